"""Where repacked models, compiled kernels and measurements are kept."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar
from uuid import uuid4

import msgspec
import platformdirs

T = TypeVar("T")


def cache_folder(kind: str) -> Path:
    root = os.environ.get("SPMD_CACHE") or platformdirs.user_cache_dir("spmd")
    return Path(root).expanduser() / kind


class Memo(Generic[T]):
    """A value that can be worked out again, so a cache that fails only costs time."""

    def __init__(self, kind: str, key: object, type: type[T]) -> None:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        self._path, self._type = cache_folder(kind) / f"{name}.json", type

    def read(self) -> T | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=self._type)
        return None

    def write(self, value: T) -> None:
        partial = self._path.with_suffix(f".{uuid4().hex}.partial")
        with suppress(OSError):
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(msgspec.json.encode(value))
            partial.replace(self._path)
