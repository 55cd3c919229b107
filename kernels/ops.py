"""A Program: one rank's forward pass, as a flat list of ops over named buffers."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray


class Rows(IntEnum):
    """Which of a step's rows a buffer holds."""

    TOKENS = 0  # all of them
    OUTPUTS = 1  # those whose logits are wanted


@dataclass(frozen=True)
class Buffer:
    """Float32 activations, `width` for each row."""

    name: str
    width: int
    rows: Rows = Rows.TOKENS
    slots: int = 1  # in a mixture, each row has one for each of its experts

    @property
    def row_bytes(self) -> int:
        return 4 * self.slots * self.width


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values on this rank: f16, or int8 with a scale for each head's."""

    layer: int
    heads: int
    head_width: int
    is_quantised: bool = False

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.heads * (self.head_width + 4 if self.is_quantised else 2 * self.head_width)


@dataclass(frozen=True)
class Embed:
    """Each token's row of `table`, which starts at `first_token`; zeros for other tokens."""

    table: str
    first_token: int
    out: Buffer
    scale: float = 1.0


@dataclass(frozen=True)
class Clear:
    """Zeros: what a rank with an empty share adds to a sum."""

    out: Buffer


@dataclass(frozen=True)
class Add:
    """out += branch * branch_scale"""

    branch: Buffer
    out: Buffer
    branch_scale: float = 1.0


@dataclass(frozen=True)
class AddNorm:
    """residual += branch * branch_scale, then out = rmsnorm(residual) * weight * gain."""

    residual: Buffer
    branch: Buffer | None
    weight: str
    epsilon: float
    out: Buffer
    branch_scale: float = 1.0
    gain: float = 1.0


@dataclass(frozen=True)
class Matmul:
    """out = x @ weight.T"""

    x: Buffer
    weight: str
    out: Buffer


@dataclass(frozen=True)
class GatedMatmul:
    """out = silu(x @ gate.T) * (x @ up.T)"""

    x: Buffer
    gate: str
    up: str
    out: Buffer


@dataclass(frozen=True)
class Experts:
    """Gated FFNs, of which each row uses the `active` that score best."""

    count: int
    active: int
    renormalise: bool  # whether the softmax is over the active experts alone
    held: range  # the others are left to other ranks


@dataclass(frozen=True)
class Dispatch:
    """Picks each row's experts, and gives their GatedMatmul. It may overwrite `scores`.

    `gate` and `up` hold `turn` rows of each expert in turn, so that ranks can split them.
    """

    x: Buffer
    scores: Buffer
    experts: Experts
    gate: str
    up: str
    turn: int
    out: Buffer


@dataclass(frozen=True)
class Combine:
    """Multiplies the slots of the last Dispatch by `down`, and mixes them by their softmax.

    `down` holds each expert's rows together.
    """

    x: Buffer
    experts: Experts
    down: str
    out: Buffer


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each query head and each key head."""

    queries: str
    keys: str
    size: int  # of a head without its padding
    epsilon: float


@dataclass(frozen=True)
class RopeStore:
    """Adds biases, normalises heads, rotates them by position, and caches keys and values."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    cache: Cache
    biases: tuple[str, str, str] | None = None
    head_norm: HeadNorm | None = None


@dataclass(frozen=True)
class Attend:
    """Causal attention. Query head h reads the cache's head (h + skew) // group."""

    queries: Buffer
    cache: Cache
    group: int
    skew: int
    scale: float
    out: Buffer
    window: int | None = None  # how many positions a row sees, its own included


@dataclass(frozen=True)
class Copy:
    """Copies as many of the rows and columns of `x` as `out` holds."""

    x: Buffer
    out: Buffer
    first_column: int = 0


@dataclass(frozen=True)
class AllReduce:
    """Replaces `x` by its sum over the ranks of the stage."""

    x: Buffer
    is_precise: bool = False  # whether it must travel unrounded


@dataclass(frozen=True)
class AllGather:
    """Joins the columns of the stage's ranks, `widths[n]` from each, into every row of `out`."""

    x: Buffer
    widths: tuple[int, ...]
    out: Buffer
    is_quantised: bool = False  # only integer matmuls read `out`, so their rounding loses nothing


@dataclass(frozen=True)
class Send:
    """Hands `x` to ranks of the next stage."""

    x: Buffer
    targets: tuple[int, ...]


@dataclass(frozen=True)
class Receive:
    """Fills `x` from a rank of the stage before."""

    x: Buffer
    source: int


Collective = AllReduce | AllGather | Send | Receive
Op = (
    Embed
    | Clear
    | Copy
    | Add
    | AddNorm
    | Matmul
    | GatedMatmul
    | Dispatch
    | Combine
    | RopeStore
    | Attend
    | Collective
)


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    result: Buffer
    frequencies: NDArray[np.float64]  # radians per position, for each pair (i, i + head_width / 2)

    @property
    def caches(self) -> list[Cache]:
        return [op.cache for op in self.ops if isinstance(op, RopeStore)]

    @property
    def collectives(self) -> list[Collective]:
        return [op for op in self.ops if isinstance(op, Collective)]
