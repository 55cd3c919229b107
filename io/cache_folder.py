"""Where repacked models, compiled kernels and measurements are kept."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs

from spmd.kernels.runtime.caching import CacheError, read_entry, write_entry

log = logging.getLogger(__name__)
_unwritable: set[Path] = set()  # the caches that the user has been told about


def cache_folder(kind: str) -> Path:
    root = os.environ.get("SPMD_CACHE") or platformdirs.user_cache_dir("spmd")
    return Path(root).expanduser() / kind


class DiskCache[T]:
    """One cached value on disk. It can be computed again, so a failed read or write is ignored."""

    def __init__(self, kind: str, key: object, type: type[T]) -> None:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        self.path, self._type = cache_folder(kind) / f"{name}.json", type

    def read(self) -> T | None:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(read_entry(self.path) or b"", type=self._type)
        return None

    def write(self, value: T) -> None:
        try:
            write_entry(self.path, msgspec.json.encode(value))
        except CacheError as error:
            if (root := self.path.parents[1]) not in _unwritable:
                _unwritable.add(root)
                log.warning("Starts will be slow: %s.", error)
