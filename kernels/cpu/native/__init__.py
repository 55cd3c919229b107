"""Kernel source. Only the compiler process imports it, so ranks never load numba."""
