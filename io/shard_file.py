"""Parts of a model file that lies elsewhere, kept in the cache at their own offsets.

Beside the sparse file, a journal has a line for each batch of bytes: its ranges and its checksum.
Bytes count as held only while they match a line, so a kill or a power cut spoils nothing.
"""

import errno
import os
import shutil
import socket
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from spmd.errors import UserError
from spmd.io import byte_ranges
from spmd.io.byte_ranges import Ranges
from spmd.io.cache_folder import cache_folder
from spmd.io.model_file import Manifest, ModelFile
from spmd.io.open_file import OpenFile
from spmd.io.parts import Part
from spmd.kernels.runtime.caching import writing_cache


class JournalEntry(msgspec.Struct):
    ranges: list[tuple[int, int]]
    checksum: int


def shards_folder() -> Path:
    """Each host has its own, since hosts that share a home must not write to one file."""
    return cache_folder("shards") / socket.gethostname()


def ranges_of(manifest: Manifest, parts: Iterable[Part], with_tokenizer: bool) -> Ranges:
    found: list[NDArray[Any]] = [np.cumsum(manifest.tokenizer)] * with_tokenizer
    for part in parts:
        for name, box in part.boxes(manifest.header).items():
            found.append(
                (manifest.extents[name].offset + box.offsets())[:, None] + [0, box.run_bytes]
            )
    return byte_ranges.union(found)


class ShardFile:
    def __init__(self, manifest: Manifest) -> None:
        extents = [manifest.tokenizer, *manifest.extents.values()]
        key = xxhash.xxh3_128_hexdigest(repr((manifest.content_id, extents)).encode())
        self.path = shards_folder() / f"{manifest.path.stem[:100]}-{key[:20]}.shard"
        self._manifest, size = manifest, max(map(sum, extents))
        with writing_cache(self.path.parent):
            self._file = os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
            if os.fstat(self._file.fileno()).st_size != size:  # or running jobs would see a change
                self._file.truncate(size)
            self._journal = self.path.with_suffix(".held").open("a+b", 0)
        for file in (self._file, self._journal):  # they stay open while the shard is in use
            weakref.finalize(self, file.close)

    def open(self, wanted: Ranges) -> ModelFile:
        """Opens it as the model, once it holds all that is wanted."""
        file, model = OpenFile(self.path, has_writers=True), self._manifest
        if not os.path.sameopenfile(file.descriptor, self._file.fileno()):
            raise UserError(f"{self.path} was replaced while it was being filled; start again")
        file.is_intact = lambda: not len(self._missing(wanted))
        return ModelFile(**vars(replace(model, path=self.path)), file=file, checksums=[])

    def lacks(self, wanted: Ranges) -> Ranges:
        """Returns the wanted bytes that are missing or damaged, if the disk has room for them."""
        missing = self._missing(wanted)
        if (short := byte_ranges.size(missing) - shutil.disk_usage(self.path).free) > 0:
            raise UserError(
                f"{self.path.parent} is {short // 10**6 + 1} MB short of room for its shard; "
                "set SPMD_CACHE, or see spmd.doctor --list-cache"
            )
        return missing

    def _missing(self, wanted: Ranges) -> Ranges:
        held, edges = [], wanted.ravel()
        self._journal.seek(0)
        for line in dict.fromkeys(self._journal.read().splitlines()):
            with suppress(msgspec.DecodeError, ValueError, OverflowError, OSError):
                batch = msgspec.json.decode(line, type=JournalEntry)
                ranges = np.array(batch.ranges, np.int64)
                first, last = np.searchsorted(edges, [ranges.min(), ranges.max() - 1], "right")
                if (first < last or first % 2) and self._checksum(ranges) == batch.checksum:
                    held.append(ranges)
        return byte_ranges.without(wanted, byte_ranges.union(held))

    def add(self, ranges: Ranges, data: bytes, checksum: int) -> None:
        with writing_cache(self.path.parent):
            rest = memoryview(data)
            for start, stop in ranges.tolist():
                if os.pwrite(self._file.fileno(), rest[: stop - start], start) < stop - start:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                rest = rest[stop - start :]
            if self._checksum(ranges) != checksum:
                raise UserError(f"{self.path} got damaged bytes; check the disk and the network")
            # A line starts with its break, so one that was cut short does not swallow the next.
            self._journal.write(
                b"\n" + msgspec.json.encode(JournalEntry(ranges.tolist(), checksum))
            )

    def _checksum(self, ranges: Ranges) -> int:
        return xxhash.xxh3_64_intdigest(byte_ranges.read(self._file.fileno(), ranges))
