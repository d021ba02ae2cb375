"""Teach a language model to say which answers it would give and how often, and measure whether that is true."""
