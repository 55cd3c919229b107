"""A module for each family, with its tiny `CASES`. See `support/cases.py`."""
