"""Files as people save them: tables, JSON, YAML, predictions and score files. Nothing here imports torch."""
