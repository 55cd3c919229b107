"""Ops that work on each row by itself: lookups, copies, sums and norms."""

from dataclasses import dataclass

from spmd.kernels.ops.buffers import Buffer
from spmd.kernels.ops.matmul import Activation


@dataclass(frozen=True)
class Embed:
    """Looks up each token in `table`, which starts at `first_token`. Other tokens get zeros."""

    table: str
    first_token: int
    out: Buffer
    scale: float = 1.0


@dataclass(frozen=True)
class Clear:
    """Fills `out` with zeros, which is what a rank with an empty shard adds to an all-reduce."""

    out: Buffer


@dataclass(frozen=True)
class Copy:
    """Copies the rows of `x` that `out` holds, and as many columns as both have room for.

    If `x` has only the output rows and `out` has all, the others may get any values.
    """

    x: Buffer
    out: Buffer
    first_column: int = 0
    first_out_column: int = 0

    @property
    def columns(self) -> int:
        return min(self.x.width - self.first_column, self.out.width - self.first_out_column)


@dataclass(frozen=True)
class ConcatHeads:
    """Each head of `out` is that head of `first`, and then of `second`."""

    first: Buffer
    second: Buffer
    heads: int
    out: Buffer


@dataclass(frozen=True)
class Add:
    """out += branch * branch_scale"""

    branch: Buffer
    out: Buffer
    branch_scale: float = 1.0


@dataclass(frozen=True)
class Scale:
    """x *= the first value of `weight`"""

    x: Buffer
    weight: str


@dataclass(frozen=True)
class SoftCap:
    """x = cap * tanh(x / cap)"""

    x: Buffer
    cap: float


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
class SumSquares:
    """Cuts each row of `x` into runs of `width` columns, and sums the squares of some `runs`.

    The sums go into the columns of `out` from `first_column` on.
    """

    x: Buffer
    width: int
    runs: range
    out: Buffer
    first_column: int


@dataclass(frozen=True)
class ShardedNorm:
    """An RMS norm in place, of a row of `size` values of which `x` has only some.

    The whole row's squares add up to the sum of these `columns` of `squares`.
    """

    x: Buffer
    weight: str
    squares: Buffer
    columns: range
    size: int
    epsilon: float


@dataclass(frozen=True)
class SigmoidGate:
    """x *= sigmoid(gate). If `is_per_row`, the first column of `gate` serves the whole row."""

    x: Buffer
    gate: Buffer
    is_per_row: bool = False


@dataclass(frozen=True)
class ActivateAndMul:
    """x = activation(x) * up"""

    x: Buffer
    up: Buffer
    activation: Activation


@dataclass(frozen=True)
class GatedNorm:
    """x = rmsnorm(x) * weight * silu(gate), for each head. All heads share the weight."""

    x: Buffer
    gate: Buffer | None  # without one, it is only the norm
    weight: str
    head_width: int
    size: int  # of a head without its padding
    epsilon: float


RowwiseOp = (
    Embed
    | Clear
    | Copy
    | ConcatHeads
    | Add
    | Scale
    | SoftCap
    | AddNorm
    | SumSquares
    | ShardedNorm
    | SigmoidGate
    | ActivateAndMul
    | GatedNorm
)
