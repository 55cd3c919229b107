"""The device memory that a bound program works in."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT, PAGE, Capacity, Weights, checked_matrix, checked_vector
from spmd.kernels.formats import LANES, Floats, WeightFormat
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.weights import DENSE, DeviceMatrix, ExpertLayout, upload


class CacheBuffer(NamedTuple):
    """The heads of a layer's cache that are in one device buffer. See `CACHE` in kv_cache.cl."""

    memory: cl.Buffer
    exponents: cl.Buffer
    first_head: int
    heads: int
    group: int
    groups: int


class StateBuffer(NamedTuple):
    """The heads of an op's recurrent state that are in one device buffer. See state.cl."""

    slots: cl.Buffer
    drafts: cl.Buffer
    first_head: int
    heads: int
    floats: int
    draft_floats: int


class Workspace:
    def __init__(self, device: Device, weights: Weights, capacity: Capacity) -> None:
        self._device, self._weights, self._capacity = device, weights, capacity
        # The same arguments give the same memory, so layers share theirs.
        self.scratch, self.staging = cache(self._scratch), cache(self._staging)
        self.cache, self.state = cache(self._cache), cache(self._state)
        self.vector = cache(self._vector)
        self._matrices: dict[str, DeviceMatrix] = {}

    def share_matrices(self, other: "Workspace") -> None:
        """Uses the matrices that `other` has uploaded, if it has the same weights."""
        if other._weights is self._weights:
            self._matrices = other._matrices

    @property
    def formats(self) -> dict[str, WeightFormat]:
        return {name: matrix.format for name, matrix in self._matrices.items()}

    def max_rows(self, kind: ops.Rows) -> int:
        return self._capacity.rows if kind is ops.Rows.TOKENS else self._capacity.outputs

    def buffer(self, buffer: ops.Buffer) -> cl.Buffer:
        if buffer.width % LANES:
            raise ValueError(f"{buffer} is not a whole number of vectors wide")
        return self.scratch(buffer.name, buffer.rows, buffer.row_bytes)

    def fill(self, buffer: ops.Buffer, row: Floats) -> None:
        """Gives every row of a buffer that no kernel writes these values."""
        rows = np.tile(row, self.max_rows(buffer.rows))
        cl.enqueue_copy(self._device.queue, self.buffer(buffer), rows)

    def matrix(
        self, name: str, columns: int, rows: int | None = None, layout: ExpertLayout = DENSE
    ) -> DeviceMatrix:
        """Returns a matrix on the device, uploading it on first use. `rows` are of one expert."""
        if name not in self._matrices:
            matrix = checked_matrix(self._weights, name, columns, rows and rows * layout.experts)
            self._matrices[name] = upload(self._device, name, matrix, layout)
        return self._matrices[name]

    def release(self) -> None:
        for memo in (self.scratch, self.cache, self.state, self.vector):
            memo.cache_clear()
        self._matrices.clear()

    def _scratch(self, name: str, kind: ops.Rows, row_bytes: int) -> cl.Buffer:
        return self._device.allocate(self.max_rows(kind) * row_bytes, f"a step's {name}")

    def _staging(self, buffer: ops.Buffer) -> Floats:
        """Returns the host memory that the buffer is copied to and from."""
        shape = self.max_rows(buffer.rows) * buffer.slots, buffer.width
        return self._device.host_array(shape, np.float32)

    def _cache(self, cache: ops.Cache) -> list[CacheBuffer]:
        pages, group = self._capacity.local_pages(cache), (cache.group, len(self._capacity.pages))
        head_bytes = pages * PAGE * cache.bytes_per_token // cache.heads
        buffers = []
        for first, heads in self._split_heads(cache.heads, head_bytes):
            memory = self._device.allocate(heads * head_bytes, "a head of the KV cache")
            exponents = self._device.allocate(pages * PAGE * heads * 2, "the KV cache's exponents")
            buffers.append(CacheBuffer(memory, exponents, first, heads, *group))
        return buffers

    def _state(self, state: ops.State) -> list[StateBuffer]:
        """Its memory is not cleared, since a sequence's first step does not read it."""
        sequences, slots = (
            self._capacity.sequences,
            self._capacity.sequences + self._capacity.snapshots,
        )
        sizes = 4 * slots * state.floats, 4 * sequences * MAX_DRAFT * state.draft_floats
        buffers = []
        for first, heads in self._split_heads(state.heads, max(sizes)):
            memory, drafts = (
                self._device.allocate(heads * size, "a head of the recurrent state", "--batch")
                for size in sizes
            )
            buffers.append(
                StateBuffer(memory, drafts, first, heads, state.floats, state.draft_floats)
            )
        return buffers

    def _split_heads(self, heads: int, head_bytes: int) -> list[tuple[int, int]]:
        """Returns the first head and the number of heads for each of the fewest buffers."""
        most = max(self._device.info.largest_buffer // head_bytes, 1)
        return [(first, min(most, heads - first)) for first in range(0, heads, most)]

    def _vector(self, name: str | None, width: int) -> cl.Buffer | None:
        if name is None:
            return None
        buffer = self._device.allocate(4 * width, name)
        cl.enqueue_copy(self._device.queue, buffer, checked_vector(self._weights, name, width))
        return buffer
