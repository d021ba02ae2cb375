"""The stages that evaluate checkpoints, judges and explanations."""
