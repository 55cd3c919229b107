"""A mixture of experts: picking each row's experts, and multiplying by them."""

import math
from dataclasses import dataclass
from typing import Literal

from spmd.kernels.ops.buffers import Buffer
from spmd.kernels.ops.matmul import Activation

Scoring = Literal["softmax", "sigmoid"]
MIN_TOTAL = 1e-20  # added to the sum that weights are renormalised by, as in DeepSeek V3


@dataclass(frozen=True)
class Route:
    """Picks each row's `active` best experts by its `scores`, which it may overwrite.

    The first columns of `ids` get the experts' ids as floats, and those of `weights` the softmax or
    sigmoid of their scores. The first of equals wins. A score that is not finite gives NaN weights.
    """

    scores: Buffer
    experts: int
    active: int
    renormalize: bool  # whether the active experts' weights sum to 1, before they are scaled
    ids: Buffer
    weights: Buffer
    scoring: Scoring = "softmax"
    bias: str | None = None  # added to the scores
    selection_bias: str | None = None  # added to the sigmoids for the choice, but not the weights
    groups: int = 1  # of consecutive experts, each of which scores the sum of its best two
    active_groups: int = 1  # the best groups, from which alone experts are chosen
    scale: float = 1.0
    expert_scales: str | None = None  # a further scale for each expert's weight


@dataclass(frozen=True)
class Experts:
    """A stack of matrices, and which of them each row uses."""

    count: int
    active: int
    held: range  # the others are left to other ranks
    ids: Buffer  # from a Route


@dataclass(frozen=True)
class GatedBiases:
    """Two vectors, each of which has `width` values for every expert."""

    gate: str
    up: str
    width: int
    first_column: int  # of an expert's values, that of the matmul's first output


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
    limit: float = math.inf
    biases: GatedBiases | None = None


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


@dataclass(frozen=True)
class AddExpertBiases:
    """Adds the biases of each row's experts to `x`, by their `weights`. `bias` has all in turn."""

    x: Buffer
    bias: str
    experts: int
    active: int
    ids: Buffer  # from a Route
    weights: Buffer


ExpertOp = Route | ExpertGatedMatmul | ExpertMatmul | AddExpertBiases
