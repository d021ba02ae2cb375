"""Resumable steps that fill the tables of a run folder. Stages are made of them."""
