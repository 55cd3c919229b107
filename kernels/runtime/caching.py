"""Locks and checksummed files, for a cache that several ranks may fill at the same time."""

import fcntl
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

import xxhash

from spmd.kernels.errors import BackendError
from spmd.kernels.runtime.directory_lock import directory_lock

log = logging.getLogger(__name__)
TRAILER_BYTES = 17  # a line break, and a checksum in hexadecimal
CANNOT_WRITE = 73  # the exit status of a compiler process whose last line is a CacheError


class CacheError(BackendError):
    """The cache cannot be written. The message names the path and the fix."""


@cache
def announce_compiling(target: str) -> None:
    log.info("Compiling kernels for %s; later starts will reuse them.", target)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Keeps other processes from working on `path`, also on a file system without locks.

    If another holds the lock and `wait` is false, it raises BlockingIOError. The lock is a hidden
    file beside `path`, whose folder must exist. A killed holder does not keep the lock.
    """
    lock = path.with_name(f".{path.name}.lock")
    while True:
        with lock.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:  # file systems without locks disagree about the errno
                break
            if _is_named(file.fileno(), lock):  # else the last holder has removed this file
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return
    lock.unlink(missing_ok=True)
    with directory_lock(lock.with_suffix(".lockdir"), wait):
        yield


def _is_named(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


@contextmanager
def writing_cache(folder: Path) -> Iterator[None]:
    """Makes a folder of the cache, and reports a failure to write in it as a CacheError."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise CacheError(
            f"cannot write to the cache in {folder} ({error.strerror or error}); "
            "set SPMD_CACHE to a writable folder with room, or see spmd.doctor --list-cache"
        ) from error


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file atomically: a reader finds all of it or nothing, even after a power cut."""
    partial = path.with_suffix(f".{uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_entry(path: Path, content: bytes) -> None:
    """Writes a file of the cache, with a checksum at its end."""
    with writing_cache(path.parent):
        write_whole(path, as_entry(content))


def as_entry(content: bytes) -> bytes:
    return content + _trailer(content)


def read_entry(path: Path) -> bytes | None:
    """Returns what `write_entry` wrote, or None if the file is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    content = data[:-TRAILER_BYTES]
    return content if data[-TRAILER_BYTES:] == _trailer(content) else None


def _trailer(content: bytes) -> bytes:
    return b"\n" + xxhash.xxh3_64_hexdigest(content).encode()


@contextmanager
def exit_on_cache_error() -> Iterator[None]:
    """In a compiler process: passes a CacheError on to the parent's `raise_cache_error`."""
    try:
        yield
    except CacheError as error:
        print(f"\n{error}", file=sys.stderr)
        sys.exit(CANNOT_WRITE)


def raise_cache_error(status: int, stderr: str) -> None:
    """Raises the CacheError that ended a compiler process, if one did."""
    if status == CANNOT_WRITE:
        raise CacheError(stderr.splitlines()[-1])
