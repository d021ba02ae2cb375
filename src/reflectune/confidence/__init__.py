"""Rating an answer that has been given."""
