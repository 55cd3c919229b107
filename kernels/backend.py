"""What a backend takes and gives: it binds a Program once, then runs it on batch after batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from spmd.kernels.formats import Floats, Matrix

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


class Timing(NamedTuple):
    compute_ms: float
    sync_ms: float


class Executable(Protocol):
    def run(self, batch: Sequence[Segment]) -> Floats:
        """The program's result buffer, valid until the next step."""

    def timing(self) -> Timing:
        """Where the last step's time went."""

    def close(self) -> None: ...


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)
