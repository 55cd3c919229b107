"""Rotary frequencies, with the scalings that stretch a model's context."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from spmd.errors import UserError
from spmd.kernels import ops
from spmd.record import Record

Positive = Annotated[float, Meta(gt=1e-30, lt=1e15)]


class Rope(Record, frozen=True, omit_defaults=True):
    """A layer's rotary embedding, which turns each head's pairs (i, i + head_dim / 2).

    A partial rope has frequencies for only the first pairs.
    """

    frequencies: tuple[float, ...]  # radians per position
    gain: float = 1.0  # of the pairs that turn, in both queries and keys
    # Queries at a position p are scaled by 1 + query_beta * log(1 + p // query_period).
    query_beta: float = 0.0
    query_period: int = 1

    def for_heads_of(self, width: int) -> ops.Rope:
        """The other pairs of a head, such as its padding, do not turn."""
        padding = (0.0,) * (width // 2 - len(self.frequencies))
        return ops.Rope(self.frequencies + padding, self.gain, self.query_beta, self.query_period)


class RopeScaling(Struct, forbid_unknown_fields=True):
    """A config's `rope_scaling` or `rope_parameters`."""

    rope_type: str | None = None
    type: str | None = None  # the older name
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    extrapolation_factor: float = 1.0
    # transformers and llama.cpp both pass these over.
    attn_factor: float | None = None
    finetuned: bool | None = None
    # These belong to longrope, which is refused by that name.
    short_factor: list[float] | None = None
    long_factor: list[float] | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    def context(self, stated: int) -> int:
        """Returns the longest context that it serves. Configs often state the unscaled length."""
        if self.kind not in ("linear", "yarn"):
            return stated
        original = self.original_max_position_embeddings or stated
        return min(max(stated, int(original * self.need("factor"))), 1 << 30)

    def need(self, name: str) -> float:
        if (value := getattr(self, name)) is None:
            raise UserError(f"the rope scaling has no {name}")
        return float(value)


def scale_rope(size: int, theta: float, context: int, scaling: RopeScaling) -> Rope:
    """`size` is how much of a head it turns."""
    if scaling.extrapolation_factor != 1:
        raise UserError(f"extrapolation_factor={scaling.extrapolation_factor} is not supported")
    if theta <= 1:
        raise UserError(f"the rope base {theta} is not above 1")
    plain = theta ** -(np.arange(0, size, 2) / size)
    original, gain = scaling.original_max_position_embeddings or context, 1.0
    # Each scaling divides the slow frequencies by its factor. They differ in which ones they keep.
    match kind := scaling.kind:
        case "default":
            return Rope(tuple(plain.tolist()))
        case "proportional":  # only the first pairs turn, as fast as if all did
            turning = int((scaling.partial_rotary_factor or 1) * size // 2)
            frequencies = plain * (np.arange(len(plain)) < turning) / (scaling.factor or 1)
            return Rope(tuple(frequencies.tolist()))
        case "linear":
            kept = np.zeros_like(plain)
        case "llama3":
            band = [scaling.need("low_freq_factor"), scaling.need("high_freq_factor")]
            kept = np.interp(plain * original / (2 * np.pi), band, [0, 1])
        case "yarn":
            kept, gain = _yarn_kept(size, theta, original, scaling), yarn_gain(scaling)
        case _:
            raise UserError(f"rope type {kind!r} is not supported (linear, llama3 and yarn are)")
    factor = scaling.need("factor")
    return Rope(tuple((plain * (kept + (1 - kept) / factor)).tolist()), gain)


def _yarn_kept(
    size: int, theta: float, original: float, scaling: RopeScaling
) -> NDArray[np.float64]:
    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(original / (2 * math.pi * times), theta)

    low, high = pair_that_turns(scaling.beta_fast or 32), pair_that_turns(scaling.beta_slow or 1)
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    kept: NDArray[np.float64] = 1 - (np.arange(size // 2) - low) / (high - low or 1e-3)
    return kept.clip(0, 1)


def yarn_gain(scaling: RopeScaling) -> float:
    if scaling.attention_factor:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return yarn_mscale(scaling, scaling.mscale) / yarn_mscale(scaling, scaling.mscale_all_dim)
    return yarn_mscale(scaling, 1)


def yarn_mscale(scaling: RopeScaling, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(scaling.need("factor"), 1))
