"""What a backend takes and gives: it binds a Program once, then runs it on batch after batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.formats import Floats, Matrix
from spmd.kernels.ops import Op

PAGE = 32  # tokens in a page of the KV cache

Weights = Mapping[str, Matrix | Floats]


class Segment(NamedTuple):
    """Consecutive tokens of one sequence. A batch is any number of segments."""

    tokens: Sequence[int]
    start: int  # the position of tokens[0]
    pages: Sequence[int]  # the cache pages of positions 0, 32, ... up to the last token
    outputs: int = 1  # logits are wanted for this many of the last tokens


class Capacity(NamedTuple):
    rows: int  # tokens in a step
    pages: int  # in the KV cache


class Timeline(NamedTuple):
    """Where a step's time went. An op may have several entries."""

    ops: Sequence[Op]
    is_sync: NDArray[np.bool_]
    clock: NDArray[np.int64]  # monotonic nanoseconds at the start of each, and at the last's end


class Executable(Protocol):
    timeline: Timeline  # of the last step

    def run(self, batch: Sequence[Segment]) -> Floats:
        """The program's result buffer, valid until the next step."""

    def close(self) -> None: ...


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
