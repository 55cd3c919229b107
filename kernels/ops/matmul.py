"""Products of activations and weights."""

import math
from dataclasses import dataclass
from typing import Literal

from spmd.kernels.ops.buffers import Buffer

Activation = Literal["silu", "gelu_tanh", "swiglu_oai"]
# gelu_tanh(x) = x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# gpt-oss's swiglu_oai is gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1).
SWIGLU_ALPHA = 1.702


@dataclass(frozen=True)
class Matmul:
    """out = x @ weight.T"""

    x: Buffer
    weight: str
    out: Buffer


@dataclass(frozen=True)
class GatedMatmul:
    """out = activation(x @ gate.T) * (x @ up.T)"""

    x: Buffer
    gate: str
    up: str
    out: Buffer
    activation: Activation = "silu"
    limit: float = math.inf  # gates are clamped from above, and ups from both sides


@dataclass(frozen=True)
class AddBias:
    """x += bias"""

    x: Buffer
    bias: str


@dataclass(frozen=True)
class HeadMatmul:
    """Multiplies each head of `x` by a matrix of its own. `weight` has their rows head by head."""

    x: Buffer
    weight: str
    heads: int
    out: Buffer


MatmulOp = HeadMatmul | Matmul | GatedMatmul | AddBias
