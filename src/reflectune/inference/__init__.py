"""Running models: loading, chat rendering, sampling and shared-prefix passes. Knows nothing of questions."""
