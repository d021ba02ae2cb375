"""Scoring summaries and grading answers."""
