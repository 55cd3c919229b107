"""The interface of a backend: it binds a Program once, then runs it on batch after batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.communicator import Communicator
from spmd.kernels.formats import Floats, Matrix
from spmd.kernels.ops import Buffer, Cache, Op, Program

PAGE = 32  # tokens in a page of the KV cache
MAX_DRAFT = 15  # draft tokens for one sequence in a step
MAX_TOP_K = 128
MAX_F16 = 65504.0  # a head with a larger key or value is cached with a power-of-two scale

type Weights = Mapping[str, Matrix | Floats]


class StateSlots(NamedTuple):
    """Where a segment finds its recurrent state, and where it leaves it."""

    slot: int = 0  # the sequence's own
    source: int | None = None  # a snapshot to start from. At position 0, the state is zeros.
    accepted: int = 0  # how many draft tokens of its last segment are to be applied first
    # Pairs of a length and a slot, which gets a copy of the state after so many tokens.
    snapshots: tuple[tuple[int, int], ...] = ()

    @property
    def first_read(self) -> int:
        return self.slot if self.source is None else self.source


class Segment(NamedTuple):
    """Consecutive tokens of one sequence. A batch is any number of segments."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]
    # For each group of caches, the pages of positions 0, 32, ... up to the last token. A page that
    # has slid out of the group's window may be any valid one, since nothing in it is attended to.
    page_tables: Sequence[Sequence[int]]
    outputs: int = 1  # logits are wanted for this many of the last tokens
    drafts: int = 0  # so many of the last tokens may yet be rejected
    state: StateSlots | None = None  # a batch of one sequence need not name its slots


class Capacity(NamedTuple):
    """The limits that a bound program's memory is sized for."""

    rows: int  # tokens in a step
    pages: tuple[int, ...]  # in each group of caches
    outputs: int  # rows of logits in a step
    context: int  # tokens in the longest sequence
    sequences: int = 1  # the first slots of recurrent state are theirs
    snapshots: int = 0  # and so many more hold snapshots

    def local_pages(self, cache: Cache) -> int:
        return cache.shard.local_pages(self.pages[cache.group])


class TopKFilter(NamedTuple):
    """Asks for the `k` tokens of a row with the highest logit + temperature * Gumbel noise."""

    first_id: int  # of the row's first column
    stop_id: int  # ids from here on are left out
    k: int  # up to MAX_TOP_K
    temperature: float
    seed: int
    position: int


class Candidates(NamedTuple):
    """Some of a row's tokens, with their logits."""

    ids: NDArray[np.intp]
    logits: Floats

    def keep(self, places: NDArray[np.intp]) -> "Candidates":
        return Candidates(self.ids[places], self.logits[places])


class Timeline(NamedTuple):
    """Where a step's time went. An op may have several entries."""

    ops: Sequence[Op]
    is_sync: NDArray[np.bool_]
    clock: NDArray[np.int64]  # monotonic nanoseconds at the start of each, and at the last's end


class Executable(Protocol):
    timeline: Timeline  # of the last step

    def write(self, buffer: Buffer, values: Floats) -> None: ...

    def read(self, buffer: Buffer) -> Floats:
        """Returns a copy of the last step's rows of a buffer."""

    def run(self, batch: Sequence[Segment]) -> Floats:
        """Runs one step. Returns the program's result buffer, which is valid until the next."""

    def run_filtered(
        self, batch: Sequence[Segment], top_k_filters: Sequence[TopKFilter]
    ) -> Floats | list[Candidates]:
        """Like `run`, but it may return only candidates that include each row's top k."""

    def close(self) -> None: ...


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def kernels(self) -> str: ...

    @property
    def arithmetic(self) -> str:
        """Backends for which this is equal compute the same bits."""

    def bind(
        self,
        program: Program,
        weights: Weights,
        capacity: Capacity,
        communicator: Communicator | None = None,
        beside: Executable | None = None,
    ) -> Executable:
        """Allocates a program's memory and loads its kernels.

        `beside` is an executable of this backend that never runs at the same time as the new one,
        so the two may share threads. With the same `weights`, they share copies of those too.
        """


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def checked_matrix(weights: Weights, name: str, columns: int, rows: int | None) -> Matrix:
    matrix = weights[name]
    if not isinstance(matrix, Matrix) or matrix.columns != columns:
        raise ValueError(f"{name} is not a matrix of {columns} columns")
    if rows not in (None, matrix.rows):
        raise ValueError(f"{name} does not have {rows} rows")
    return matrix


def checked_vector(weights: Weights, name: str, width: int) -> Floats:
    vector = weights[name]
    if isinstance(vector, Matrix) or vector.shape != (width,) or vector.dtype != np.float32:
        raise ValueError(f"{name} is not a vector of {width} floats")
    return vector
