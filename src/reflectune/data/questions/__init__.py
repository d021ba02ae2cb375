"""Questions: what they are, and how they are read from files and datasets and split."""
