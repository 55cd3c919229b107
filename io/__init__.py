"""Models on disk: the sources that we read, their conversion, and the model file."""

from spmd.io import errors  # so that `spmd.io.errors` needs no import of its own

__all__ = ["errors"]
