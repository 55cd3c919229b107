"""The CPU backend: numba kernels, compiled ahead of use and replayed from a call table."""
