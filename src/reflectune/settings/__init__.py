"""Typed settings, with the default prompts. Nothing here imports torch, so that a recipe is checked at once."""
