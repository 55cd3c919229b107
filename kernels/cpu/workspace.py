"""The memory that a bound program works in, and checked access to its weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT, PAGE, Capacity, Weights, checked_matrix, checked_vector
from spmd.kernels.cpu.abi import EXPONENTS_START
from spmd.kernels.cpu.inputs import Inputs
from spmd.kernels.formats import LANES, Bytes, Floats, Matrix
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, LongPtr, pointer
from spmd.kernels.runtime.pool import allocate


class Grouping(NamedTuple):
    """Which rows a matmul has, and which of its experts each one goes to."""

    rows: LongPtr
    max_rows: int
    group_count: LongPtr
    groups: Any  # an array of abi.Group
    experts: int = 1


class Activations(NamedTuple):
    at: FloatPtr
    width: int
    grouping: Grouping

    @property
    def rows(self) -> LongPtr:
        return self.grouping.rows


class CacheMemory(NamedTuple):
    """One layer's KV cache, as native/cache_pages.py describes it."""

    pages: Bytes
    exponents: Bytes


class StateMemory(NamedTuple):
    """One op's recurrent state: every slot, and what sequences keep of their draft rows."""

    slots: Bytes
    drafts: Bytes


class SequenceMemory(NamedTuple):
    """What outlasts a step. It takes memory only as it is used."""

    caches: Mapping[ops.Cache, CacheMemory]
    states: Mapping[ops.State, StateMemory]

    @classmethod
    def allocate(cls, program: ops.Program, capacity: Capacity) -> "SequenceMemory":
        def zeros(size: int) -> Bytes:
            return allocate((size,), np.uint8, is_sparse=True)

        caches, states = {}, {}
        for cache in program.caches:
            tokens = capacity.local_pages(cache) * PAGE
            exponents = zeros(EXPONENTS_START + tokens * 2 * cache.heads)
            caches[cache] = CacheMemory(zeros(tokens * cache.bytes_per_token), exponents)
        for state in program.states:
            slots = zeros((capacity.sequences + capacity.snapshots) * state.slot_bytes)
            drafts = zeros(capacity.sequences * MAX_DRAFT * state.draft_row_bytes)
            states[state] = StateMemory(slots, drafts)
        return cls(caches, states)


class Workspace:
    def __init__(
        self,
        program: ops.Program,
        weights: Weights,
        capacity: Capacity,
        kept: SequenceMemory,
    ) -> None:
        self.inputs = Inputs(capacity, program)
        self._weights, self.capacity = weights, capacity
        self._caches, self._states = kept
        self._arrays: dict[object, NDArray[Any]] = {}

    def array(self, name: object, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """The same name and shape give the same memory, so layers share theirs."""
        if (name, shape) not in self._arrays:
            self._arrays[name, shape] = allocate(shape, dtype)
        return self._arrays[name, shape]

    def memory(self, buffer: ops.Buffer) -> Floats:
        if buffer.width % LANES:
            raise ValueError(f"{buffer} is not a whole number of vectors wide")
        return self.array(buffer, (self.capacity.rows * buffer.slots, buffer.width), np.float32)

    def buffer(self, buffer: ops.Buffer) -> Activations:
        group, rows = self.inputs.groups[buffer.rows], pointer(self.inputs.counts[buffer.rows :])
        group_count = pointer(self.inputs.group_counts[buffer.rows :])
        grouping = Grouping(rows, self.capacity.rows, group_count, pointer(group))
        return Activations(pointer(self.memory(buffer)), buffer.width, grouping)

    def temporary(self, name: str, width: int, grouping: Grouping) -> Activations:
        memory = self.array(name, (grouping.max_rows, width), np.float32)
        return Activations(pointer(memory), width, grouping)

    def cache(self, cache: ops.Cache) -> BytePtr:
        address: BytePtr = pointer(self._caches[cache].pages)
        return address

    def exponents(self, cache: ops.Cache) -> BytePtr:
        address: BytePtr = pointer(self._caches[cache].exponents)
        return address

    def scan(self, state: ops.State) -> tuple[LongPtr, BytePtr, LongPtr, FloatPtr, FloatPtr, int]:
        """Returns the fields that the arguments of each kernel with a state begin with."""
        inputs, (slots, drafts) = self.inputs, self._states[state]
        step = pointer(inputs.scan_count), pointer(inputs.scans), pointer(inputs.snapshots)
        return *step, pointer(slots), pointer(drafts), state.heads

    def matrix(self, name: str, columns: int, rows: int | None = None) -> Matrix:
        return checked_matrix(self._weights, name, columns, rows)

    def vector(self, name: str | None, width: int) -> Any:
        """Returns the vector's address, or null if there is no name."""
        return 0 if name is None else pointer(checked_vector(self._weights, name, width))

    def vector_or(self, name: str | None, width: int, default: float) -> Any:
        """Returns the vector's address, or that of one that is all `default`."""
        if name is not None:
            return self.vector(name, width)
        filled = self.array(("filled", default), (width,), np.float32)
        filled[:] = default
        return pointer(filled)
