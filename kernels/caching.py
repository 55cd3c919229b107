"""Filling a cache that ranks which start together share."""

import logging
import os
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from uuid import uuid4

log = logging.getLogger(__name__)


@cache
def announce_compiling(target: str) -> None:
    log.info("Compiling kernels for %s; later starts will reuse them.", target)


def locked(path: Path) -> AbstractContextManager[object]:
    """One rank makes `path`, while the others wait."""
    from filelock import FileLock  # slow to import, and a warm start has no use for it

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds all of it or nothing, even after a power cut."""
    partial = path.with_suffix(f".{uuid4().hex}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
