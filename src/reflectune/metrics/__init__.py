"""The numbers that the product reports. Knows nothing of recipes or run folders."""
