"""Drawing answers, grouping them and summarizing them. Knows nothing of recipes or run folders."""
