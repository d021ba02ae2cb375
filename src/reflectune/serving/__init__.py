"""Answering questions with a model or an adapter."""
