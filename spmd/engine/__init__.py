"""Loading a model on every rank, stepping it, and turning logits into text."""
