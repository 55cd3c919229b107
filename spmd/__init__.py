"""Run one language model across several ordinary machines."""
