"""Mapping parts of a model file into memory, and nothing around them."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from spmd.io import sigbus
from spmd.io.model_file import Manifest, ModelFile
from spmd.io.open_file import OpenFile
from spmd.io.parts import DatasetSlice, Part
from spmd.io.sigbus import libc
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import Bytes, Floats, Matrix
from spmd.models.tensors import round_up

FAULT_AROUND = 1 << 16  # bytes that one page fault maps
READ_AHEAD = 1 << 17  # the kernel cuts a longer request down to its read-ahead limit


def map_parts(manifest: Manifest, parts: Iterable[Part]) -> dict[str, Matrix | Floats]:
    """A ModelFile is mapped through its descriptor. For a bare manifest, the file is opened."""
    model = manifest.open()
    return {part.tensor.name: _map_part(model, part) for part in parts}


class LazyWeights(Mapping[str, Matrix | Floats]):
    """Weights for a backend that copies them. Each is mapped only while it is referred to."""

    def __init__(self, manifest: Manifest, parts: Iterable[Part], evicts: bool) -> None:
        """With `evicts`, their pages then leave the system's file cache too."""
        self._model, self._evicts = manifest.open(), evicts
        self._parts = {part.tensor.name: part for part in parts}
        self._last: Part | None = None

    def __getitem__(self, name: str) -> Matrix | Floats:
        self._release_last()
        self._last = self._parts[name]
        return map_parts(self._model, [self._last])[name]

    def _release_last(self) -> None:
        if self._evicts and self._last:
            for name, box in self._last.boxes(self._model.header).items():
                span = self._model.extents[name].offset + box.frame.start, box.frame.length
                os.posix_fadvise(self._model.file.descriptor, *span, os.POSIX_FADV_DONTNEED)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def _map_part(model: ModelFile, part: Part) -> Matrix | Floats:
    header, tensor = model.header, part.tensor
    data, *supers = (
        _map_box(model.file, model.extents[name].offset, box, tensor.is_lazy)
        for name, box in part.boxes(header).items()
    )
    if not tensor.columns:
        return data.ravel().view(np.float32)
    format = FORMATS[header.formats[tensor.name]]
    data = data.reshape(len(data), -1, header.datasets(tensor)[tensor.name][-1])
    if not supers:
        return Matrix(format, data)
    if tensor.is_row_parallel:
        by_strip = supers[0].reshape(len(supers[0]), -1, format.super_bytes).swapaxes(0, 1)
    else:
        by_strip = supers[0].reshape(data.shape[1], -1, format.super_bytes)
    return Matrix(format, data, by_strip, part.tiles.start % format.super_tiles)


def _map_box(file: OpenFile, dataset: int, box: DatasetSlice, is_lazy: bool) -> Bytes:
    """Returns [panels, bytes]. Other ranks' experts keep their places in it, and are never read."""
    start, shape, step = box.frame
    lead = (dataset + start) % mmap.PAGESIZE
    memory = _map(file, dataset + start - lead, lead + box.frame.length)
    # While loading, the kernel's own read-ahead would run on into the next rank's bytes.
    libc.madvise(memory.ctypes.data, len(memory), mmap.MADV_RANDOM)
    if not is_lazy:
        _load(memory, box.offsets() - start + lead, box.run_bytes)
    # Left as random, the pages would be the first to be evicted, and come back one at a time.
    libc.madvise(memory.ctypes.data, len(memory), mmap.MADV_NORMAL)
    frame: Bytes = np.ndarray(shape, np.uint8, memory, lead, (step, 1))
    if len(rows := box.held[3]) == box.shape[3]:
        return frame
    # A few rows of each expert are slivers of pages. Left in place, they would hold on to the
    # rest of those pages, and read at two thirds of the speed.
    cells = frame.reshape(len(frame), -1, box.shape[3], box.cell_bytes)
    return cells[:, :, rows.start : rows.stop].copy().reshape(len(frame), -1)


def _map(file: OpenFile, offset: int, length: int) -> Bytes:
    # Python's own mmap keeps a descriptor for each mapping, and a shard has hundreds.
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.descriptor, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_uint8 * length).from_address(address)
    sigbus.guard(address, length, file)
    weakref.finalize(memory, sigbus.unmap, address).atexit = False
    data: Bytes = np.frombuffer(memoryview(memory), np.uint8)
    data.flags.writeable = False
    return data


def _load(memory: Bytes, offsets: NDArray[np.int64], run_bytes: int) -> None:
    """Brings in the pages of some runs, and no others."""
    address, page = memory.ctypes.data, mmap.PAGESIZE
    starts, stops = (offsets // page * page).tolist(), (offsets + run_bytes).tolist()
    for start, stop in zip(starts, stops, strict=True):
        for at in range(start, stop, READ_AHEAD):
            libc.madvise(address + at, min(READ_AHEAD, stop - at), mmap.MADV_WILLNEED)
    touches = np.append(np.arange(0, run_bytes, FAULT_AROUND), run_bytes - 1)
    memory.take(offsets[:, None] + touches)  # which lets other threads run while the disk is slow
    # A fault also maps the pages around it that happen to be cached, which may be another rank's.
    for stop, start in zip([0, *stops], [*starts, round_up(len(memory), page)], strict=True):
        if (gap := round_up(stop, page)) < start:
            libc.madvise(address + gap, start - gap, mmap.MADV_DONTNEED)
