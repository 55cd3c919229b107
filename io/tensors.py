"""The tensors that a spec implies, and how each is padded and cut into panels."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.io.spec import Layer, ModelSpec, round_up
from spmd.kernels.formats import BLOCK, LANES


class Split(Enum):
    """What an axis counts, if ranks divide it among themselves."""

    HEADS = auto()
    KV_HEADS = auto()
    FFN = auto()
    VOCABULARY = auto()


class Axis(NamedTuple):
    """`parts` runs of `size` values, each padded with zeros to `padded`."""

    size: int
    padded: int
    parts: int = 1
    split: Split | None = None
    unit: int = 0  # the stored values that go to a rank together

    @property
    def source_length(self) -> int:
        return self.parts * self.size

    @property
    def length(self) -> int:
        return self.parts * self.padded

    @property
    def units(self) -> int:
        return self.length // self.unit if self.split else 1

    def places(self) -> NDArray[np.int64]:
        """Where each of the source's values is stored."""
        return (np.arange(self.parts)[:, None] * self.padded + np.arange(self.size)).ravel()


class Tensor(NamedTuple):
    """A matrix [rows, columns], or a vector, which has no columns."""

    role: str
    layer: int | None
    rows: Axis
    columns: Axis | None = None

    @property
    def name(self) -> str:
        return tensor_name(self.role, self.layer)

    @property
    def source_shape(self) -> tuple[int, ...]:
        return tuple(axis.source_length for axis in (self.rows, self.columns) if axis)


def tensor_name(role: str, layer: int | None = None) -> str:
    return role if layer is None else f"layers.{layer}.{role}"


def vocabulary_axis(spec: ModelSpec) -> Axis:
    return Axis(spec.vocabulary, round_up(spec.vocabulary, LANES), 1, Split.VOCABULARY, LANES)


def ffn_axis(width: int) -> Axis:
    """Wide panels read faster, and many panels divide more evenly among ranks."""
    padded = round_up(width, BLOCK)
    unit = next((n for n in (256, 128, 64) if padded % n == 0 and padded // n >= 48), BLOCK)
    return Axis(width, padded, 1, Split.FFN, unit)


def inventory(spec: ModelSpec) -> list[Tensor]:
    """Every tensor, in the order that a forward pass reads them."""
    hidden, vocabulary = Axis(spec.hidden, spec.hidden), vocabulary_axis(spec)
    tensors = [Tensor("embedding", None, vocabulary, hidden)]
    for index, layer in enumerate(spec.layers):
        tensors += [Tensor(role, index, *axes) for role, axes in _layer_axes(spec, layer).items()]
    tensors.append(Tensor("final_norm", None, hidden))
    if not spec.tied:
        tensors.append(Tensor("output", None, vocabulary, hidden))
    return tensors


def _layer_axes(spec: ModelSpec, layer: Layer) -> dict[str, tuple[Axis, Axis | None]]:
    def heads(count: int, split: Split) -> Axis:
        # Each half of a head is padded by itself, so that rope's pairs stay half a head apart.
        return Axis(spec.head_dim // 2, spec.head_width // 2, 2 * count, split, spec.head_width)

    hidden, inner = Axis(spec.hidden, spec.hidden), ffn_axis(layer.ffn.width)
    queries = heads(layer.attention.heads, Split.HEADS)
    keys = heads(layer.attention.kv_heads, Split.KV_HEADS)
    return {
        "attention_norm": (hidden, None),
        "query": (queries, hidden),
        "key": (keys, hidden),
        "value": (keys, hidden),
        "attention_output": (hidden, queries),
        "ffn_norm": (hidden, None),
        "gate": (inner, hidden),
        "up": (inner, hidden),
        "down": (hidden, inner),
    }
