"""Models on disk: the sources that we read, their conversion, and the model file."""
