"""The OpenCL backend: the kernels in `cl/`, with their arguments set once, replayed natively."""
