"""The linear dynamic model."""
