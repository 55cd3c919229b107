"""What a model is: its spec, each kind of layer, and each family. Nothing here knows of ranks."""
