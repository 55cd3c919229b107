"""The kernels behind collectives, and their argument records."""
