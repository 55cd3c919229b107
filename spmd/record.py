"""The base of all that spmd stores as JSON."""

from msgspec import Struct


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """Plain, hashable data. A field that a reader does not know is an error, never ignored."""
