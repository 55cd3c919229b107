"""Rotary frequencies, with the scalings that stretch a model's context."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from spmd.io.errors import UserError

Positive = Annotated[float, Meta(gt=0, lt=1e30)]


class RopeScaling(Struct):
    """A config's `rope_scaling` or `rope_parameters`."""

    rope_type: str | None = None
    type: str | None = None  # the older name
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1.0
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None

    def need(self, name: str) -> float:
        if (value := getattr(self, name)) is None:
            raise UserError(f"the rope scaling has no {name}")
        return float(value)


def frequencies(head_dim: int, theta: float, scaling: RopeScaling) -> tuple[float, ...]:
    if scaling.partial_rotary_factor != 1:
        raise UserError(f"partial_rotary_factor={scaling.partial_rotary_factor} is not supported")
    plain = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    match scaling.rope_type or scaling.type or "default":
        case "default":
            return tuple(plain.tolist())
        case "llama3":
            low, high = scaling.need("low_freq_factor"), scaling.need("high_freq_factor")
            turns = plain * scaling.need("original_max_position_embeddings") / (2 * np.pi)
            kept = np.interp(turns, [low, high], [0, 1])
        case other:
            raise UserError(f"rope type {other!r} is not supported (default and llama3 are)")
    return tuple((plain * (kept + (1 - kept) / scaling.need("factor"))).tolist())
