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


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values on this rank, in f16."""

    layer: int
    heads: int
    head_width: int

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.heads * self.head_width * 2


@dataclass(frozen=True)
class Embed:
    """Each token's row of `table`, which starts at `first_token`; zeros for other tokens."""

    table: str
    first_token: int
    out: Buffer


@dataclass(frozen=True)
class Clear:
    """Zeros: what a rank with an empty share adds to a sum."""

    out: Buffer


@dataclass(frozen=True)
class AddNorm:
    """residual += branch, then out = rmsnorm(residual) * weight."""

    residual: Buffer
    branch: Buffer | None
    weight: str
    epsilon: float
    out: Buffer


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
class RopeStore:
    """Rotates queries and keys by their position, and stores keys and values in the cache."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    cache: Cache


@dataclass(frozen=True)
class Attend:
    """Causal attention. Query head h reads the cache's head (h + skew) // group."""

    queries: Buffer
    cache: Cache
    group: int
    skew: int
    scale: float
    out: Buffer


@dataclass(frozen=True)
class KeepOutputs:
    """Copies the rows whose logits are wanted."""

    x: Buffer
    out: Buffer


@dataclass(frozen=True)
class AllReduce:
    """Replaces `x` by its sum over all ranks."""

    x: Buffer


@dataclass(frozen=True)
class AllGather:
    """Joins each rank's columns, `widths[rank]` of them, into every row of `out`."""

    x: Buffer
    widths: tuple[int, ...]
    out: Buffer


Collective = AllReduce | AllGather
Op = Embed | Clear | AddNorm | Matmul | GatedMatmul | RopeStore | Attend | KeepOutputs | Collective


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
