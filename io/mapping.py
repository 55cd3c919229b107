"""Mapping parts of a model file into memory, and nothing around them."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from spmd.io.model_file import Extent, Manifest
from spmd.io.tensors import Tensor
from spmd.kernels.formats import FORMATS, LANES, Bytes, Floats, Matrix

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

    def locate(self, manifest: Manifest) -> tuple[Extent, tuple[int, ...]]:
        """The part's bytes in the file, and their shape."""
        tensor, shape = self.tensor, manifest.header.stored_shape(self.tensor)
        offset, size = manifest.extents[tensor.name]
        if self.units is not None:
            if tensor.rows.split:
                offset += size // tensor.rows.units * self.units.start
                shape = (1, len(self.units) * tensor.rows.unit // LANES, shape[2])
            else:
                offset += size // shape[0] * self.units.start
                shape = (len(self.units), *shape[1:])
        return Extent(offset, prod(shape)), shape


def map_parts(manifest: Manifest, parts: Iterable[Part]) -> dict[str, Matrix | Floats]:
    weights: dict[str, Matrix | Floats] = {}
    with manifest.path.open("rb") as file:
        for part in parts:
            name, (extent, shape) = part.tensor.name, part.locate(manifest)
            # A step reads only a few rows of an embedding that is not also the output matrix.
            data = _map(file.fileno(), extent, load=name != "embedding" or manifest.spec.tied)
            if format := manifest.header.formats.get(name):
                weights[name] = Matrix(FORMATS[format], data.reshape(shape))
            else:
                weights[name] = data.view(np.float32)
    return weights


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
