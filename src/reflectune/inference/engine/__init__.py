"""Fast passes over local weights, on torch and transformers alone."""
