"""Where repacked models, compiled kernels and measurements are kept."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import platformdirs

from spmd.kernels.caching import write_whole

T = TypeVar("T")


def cache_folder(kind: str) -> Path:
    root = os.environ.get("SPMD_CACHE") or platformdirs.user_cache_dir("spmd")
    return Path(root).expanduser() / kind


class Memo(Generic[T]):
    """A value that can be worked out again, so a cache that fails only costs time."""

    def __init__(self, kind: str, key: object, type: type[T]) -> None:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        self.path, self._type = cache_folder(kind) / f"{name}.json", type

    def read(self) -> T | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self.path.read_bytes(), type=self._type)
        return None

    def write(self, value: T) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, msgspec.json.encode(value))
