"""Which rank holds what, and the program that each one runs."""
