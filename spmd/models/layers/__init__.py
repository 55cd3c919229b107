"""One file for each kind of layer: its tensors, its ops and the state that it keeps."""
