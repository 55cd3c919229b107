"""Loading a model on every rank, and running its steps."""
