"""Reading questions and answers. Imports no torch."""
