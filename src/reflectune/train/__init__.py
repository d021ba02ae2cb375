"""The stages that train adapters."""
