"""The model and its data."""
