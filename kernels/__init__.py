"""The ops of a forward pass, the weight formats, and the backends that run them."""
