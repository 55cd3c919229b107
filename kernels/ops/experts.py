"""A mixture of experts: picking each row's experts, and multiplying by them."""

from dataclasses import dataclass

from spmd.kernels.ops.buffers import Buffer
from spmd.kernels.ops.matmul import Activation


@dataclass(frozen=True)
class Route:
    """Picks each row's `active` best-scoring experts. It may overwrite `scores`.

    The first columns of `ids` get the experts' ids as floats, and those of `weights` their softmax.
    """

    scores: Buffer
    experts: int
    active: int
    renormalize: bool  # whether the softmax is over the active experts alone
    ids: Buffer
    weights: Buffer


@dataclass(frozen=True)
class Experts:
    """A stack of matrices, and which of them each row uses."""

    count: int
    active: int
    held: range  # the others are left to other ranks
    ids: Buffer  # from a Route


@dataclass(frozen=True)
class ExpertGatedMatmul:
    """A GatedMatmul by each of a row's experts, into the slots of `out`.

    `gate` and `up` alternate between experts every `interleave` rows.
    """

    x: Buffer
    experts: Experts
    gate: str
    up: str
    interleave: int
    out: Buffer
    activation: Activation = "silu"


@dataclass(frozen=True)
class ExpertMatmul:
    """Multiplies each slot of `x` by its expert's matrix, and sums a row's slots by `weights`.

    `weight` holds each expert's rows together.
    """

    x: Buffer
    experts: Experts
    weight: str
    weights: Buffer  # from a Route
    out: Buffer


ExpertOp = Route | ExpertGatedMatmul | ExpertMatmul
