"""Where the manual says that `UserError` is."""

from spmd.errors import UserError

__all__ = ["UserError"]
