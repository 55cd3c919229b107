"""Quantising with a sample of what the model will be given."""
