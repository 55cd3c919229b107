"""Reading a model file through its checksums."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

import numpy as np

from spmd.errors import UserError
from spmd.io import byte_ranges
from spmd.io.byte_ranges import Ranges
from spmd.io.cache_folder import DiskCache, cache_folder
from spmd.io.model_file import CHECKSUM_THREADS, ModelFile, checksum, checksummed_pieces
from spmd.io.open_file import Version
from spmd.kernels.runtime.caching import locked


class Verified(NamedTuple):
    """The bytes that matched their checksums in one version of a file."""

    content_id: str
    version: Version
    ranges: list[tuple[int, int]]


class VerifiedReader:
    def __init__(self, model: ModelFile) -> None:
        self._model, self._pieces = model, checksummed_pieces(model.extents)
        self._spans = np.cumsum([extent for _, extent in self._pieces], axis=1)
        self._is_verified = np.zeros(len(self._pieces), bool)

    def read(self, ranges: Ranges) -> bytes:
        self.verify(ranges)
        data = byte_ranges.read(self._model.file.descriptor, ranges)
        self._model.file.check()
        return data

    def verify(self, ranges: Ranges) -> Ranges:
        """Checks the checksummed pieces that the ranges touch. Returns all that it has checked."""
        firsts = np.searchsorted(ranges[:, 1], self._spans[:, 0], "right")
        lasts = np.searchsorted(ranges[:, 0], self._spans[:, 1])
        fresh = np.flatnonzero((firsts < lasts) & ~self._is_verified).tolist()
        with ThreadPoolExecutor(CHECKSUM_THREADS) as pool:
            list(pool.map(self._verify_piece, fresh))
        return byte_ranges.union([self._spans[self._is_verified]])

    def _verify_piece(self, piece: int) -> None:
        (name, extent), path = self._pieces[piece], self._model.path
        try:
            found = checksum(self._model.file.descriptor, extent)
        except OSError as error:
            raise UserError(f"cannot read {path} ({error.strerror}); check its disk") from error
        if found != self._model.checksums[piece]:
            is_cached = path.parent == cache_folder("models").absolute()
            fix = "delete it, and it is repacked" if is_cached else "copy or repack it again"
            raise UserError(f"{path} is damaged in {name}; {fix}")
        self._is_verified[piece] = True


def verify_once(model: ModelFile, ranges: Ranges) -> None:
    """Checks the bytes that this host has not yet checked in this version of the file."""
    file, version = model.file, model.file.version
    memo = DiskCache("verified", (socket.gethostname(), file.identity), Verified)

    def remembered() -> Ranges:
        found = memo.read()
        is_current = found and (found.content_id, found.version) == (model.content_id, version)
        return byte_ranges.union([found.ranges] if found and is_current else [])

    def is_intact() -> bool:
        with suppress(UserError):
            _verify(model, ranges)
            return True
        return False

    file.is_intact = is_intact
    if not len(unchecked := byte_ranges.without(ranges, remembered())):
        return
    is_settled = version.is_settled()
    try:
        checked = _verify(model, unchecked)
    finally:
        file.check()  # a file that has just been overwritten is not called damaged
    if is_settled and file.version == version:
        with ExitStack() as stack:
            with suppress(OSError):  # the write below reports a cache that cannot be written
                memo.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(memo.path))  # this host's other ranks add theirs
            both = byte_ranges.union([remembered(), checked])
            memo.write(Verified(model.content_id, version, both.tolist()))


def _verify(model: ModelFile, ranges: Ranges) -> Ranges:
    # The kernel's read-ahead would run on into other ranks' bytes.
    os.posix_fadvise(model.file.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    try:
        return VerifiedReader(model).verify(ranges)
    finally:
        os.posix_fadvise(model.file.descriptor, 0, 0, os.POSIX_FADV_NORMAL)
