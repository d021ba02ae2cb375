"""Numbers with intervals. Knows nothing of models or questions."""
