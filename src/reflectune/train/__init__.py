"""The stages that train and export adapters."""
