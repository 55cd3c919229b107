"""Mapping parts of a model file into memory, and nothing around them."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from spmd.io.model_file import SUPERS, Extent, Manifest
from spmd.io.tensors import Tensor
from spmd.kernels.formats import BLOCK, FORMATS, SUPER_TILES, Bytes, Floats, Matrix

READ_AHEAD = 1 << 17  # the kernel cuts a longer request down to its read-ahead limit

# Python's own mmap keeps a descriptor for each mapping, and a shard has hundreds.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Part(NamedTuple):
    """Some units of a tensor's split axis; or, with no range, all of the tensor."""

    tensor: Tensor
    units: range | None = None

    @property
    def tiles(self) -> range:
        """Of a matrix: the columns held, in tiles."""
        assert self.tensor.columns
        if self.units is None or not self.tensor.columns.split:
            return range(self.tensor.columns.length // BLOCK)
        each = self.tensor.columns.unit // BLOCK
        return range(self.units.start * each, self.units.stop * each)

    def locate(self, manifest: Manifest) -> dict[str, tuple[Extent, tuple[int, ...]]]:
        """The part's bytes in each of the tensor's datasets, and their shape."""
        found = {}
        for name, shape in manifest.header.datasets(self.tensor).items():
            axis, held = self._range(name, shape)
            offset = manifest.extents[name].offset + held.start * prod(shape[axis + 1 :])
            shape = (*shape[:axis], len(held), *shape[axis + 1 :])
            found[name] = Extent(offset, prod(shape)), shape
        return found

    def size(self, manifest: Manifest) -> int:
        return sum(extent.size for extent, _ in self.locate(manifest).values())

    def is_read_whole(self, manifest: Manifest) -> bool:
        """A step reads only a few rows of an embedding that is not also the output matrix."""
        return self.tensor.role != "embedding" or manifest.spec.tied

    def _range(self, name: str, shape: tuple[int, ...]) -> tuple[int, range]:
        """A dataset's outermost axis that is longer than 1, and the part's range of it."""
        tensor, is_supers = self.tensor, name.endswith(SUPERS)
        if self.units is None:
            return 0, range(shape[0])
        if tensor.rows.split:
            axis = 0 if is_supers or not tensor.columns else 1
            each = shape[axis] // tensor.rows.units
            return axis, range(self.units.start * each, self.units.stop * each)
        if is_supers:  # neighbours share the super-scales that span their border
            return 0, range(self.tiles.start // SUPER_TILES, -(-self.tiles.stop // SUPER_TILES))
        return 0, self.units


def map_parts(manifest: Manifest, parts: Iterable[Part]) -> dict[str, Matrix | Floats]:
    with manifest.path.open("rb") as file:
        return {part.tensor.name: _map_part(file.fileno(), manifest, part) for part in parts}


def _map_part(descriptor: int, manifest: Manifest, part: Part) -> Matrix | Floats:
    data, *supers = (
        _map(descriptor, extent, part.is_read_whole(manifest)).reshape(shape)
        for extent, shape in part.locate(manifest).values()
    )
    if not part.tensor.columns:
        return data.view(np.float32)
    format = FORMATS[manifest.header.formats[part.tensor.name]]
    if not supers:
        return Matrix(format, data)
    by_strip = supers[0].swapaxes(0, 1) if part.tensor.columns.split else supers[0]
    return Matrix(format, data, by_strip, part.tiles.start % SUPER_TILES)


def _map(descriptor: int, extent: Extent, load: bool) -> Bytes:
    lead = extent.offset % mmap.PAGESIZE
    length, start = lead + extent.size, extent.offset - lead
    address = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * length).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, length).atexit = False
    data: Bytes = np.frombuffer(memoryview(memory), np.uint8)
    data.flags.writeable = False
    # The kernel's own read-ahead would run on into the next rank's bytes.
    _libc.madvise(address, length, mmap.MADV_RANDOM)
    if load:
        for at in range(0, length, READ_AHEAD):
            _libc.madvise(address + at, min(READ_AHEAD, length - at), mmap.MADV_WILLNEED)
        data[:: 16 * mmap.PAGESIZE].max()  # each fault maps its 16 neighbours
    return data[lead:]
