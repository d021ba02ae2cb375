"""The stages that make training data: sample, summarize and pairs."""
