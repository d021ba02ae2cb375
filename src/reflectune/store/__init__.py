"""The run folder: its records, its adapters, and how processes share the writing of it."""
