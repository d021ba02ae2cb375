"""The built-in strategies. Each is registered in `summaries/strategies.py`."""
