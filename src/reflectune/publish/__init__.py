"""Exporting an adapter with its model card."""
