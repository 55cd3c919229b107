"""The tensors that a spec implies, and how each is padded and cut into panels."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.io.spec import Attention, FeedForward, Linear, Mixture, ModelSpec, round_up
from spmd.kernels.formats import BLOCK, LANES, Floats


class Split(Enum):
    """What an axis counts, if ranks divide it among themselves."""

    HEADS = auto()
    KV_HEADS = auto()
    FFN = auto()
    HIDDEN = auto()
    OUTPUTS = auto()  # rows of a matrix that is split by its columns, except in exact mode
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

    def values_before(self, place: int) -> int:
        return place // self.padded * self.size + min(place % self.padded, self.size)

    def pad_columns(self, matrix: Floats) -> Floats:
        if self.length == self.source_length:
            return matrix
        padded = np.zeros((len(matrix), self.length), np.float32)
        padded[:, self.places()] = matrix
        return padded


class Tensor(NamedTuple):
    """A matrix [rows, columns], or a vector, which has no columns."""

    role: str
    layer: int | None
    rows: Axis
    columns: Axis | None = None
    experts: int = 1  # each has `rows`

    @property
    def turn(self) -> int:
        """Rows of one expert that are stored together, so that a rank's rows are contiguous."""
        takes_turns = self.experts > 1 and self.rows.split is Split.FFN
        return self.rows.unit if takes_turns else self.rows.length

    def stored_row(self, expert: int, row: int) -> int:
        return (row // self.turn * self.experts + expert) * self.turn + row % self.turn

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


def panelled_axis(width: int, split: Split) -> Axis:
    """Wide panels read faster, and many panels divide more evenly among ranks."""
    padded = round_up(width, BLOCK)
    unit = next((n for n in (256, 128, 64) if padded % n == 0 and padded // n >= 48), BLOCK)
    return Axis(width, padded, 1, split, unit)


def output_axis(spec: ModelSpec) -> Axis:
    return Axis(spec.hidden, spec.hidden, 1, Split.OUTPUTS, LANES)


def embedding(spec: ModelSpec) -> Tensor:
    return Tensor("embedding", None, vocabulary_axis(spec), Axis(spec.hidden, spec.hidden))


def inventory(spec: ModelSpec) -> Iterator[Tensor]:
    """Every tensor, in the order that a forward pass reads them."""
    yield embedding(spec)
    for block in range(spec.blocks):
        yield from block_tensors(spec, block)


def block_tensors(spec: ModelSpec, block: int) -> Iterator[Tensor]:
    index, hidden = block // 2, Axis(spec.hidden, spec.hidden)
    if index == len(spec.layers):
        yield Tensor("final_norm", None, hidden)
        if not spec.tied:
            yield Tensor("output", None, vocabulary_axis(spec), hidden)
        return
    name, outputs = "ffn" if block % 2 else "attention", output_axis(spec)
    if half := spec.half(block):
        yield Tensor(f"{name}_norm", index, hidden)
    match half:
        case Linear():
            yield Tensor(f"{name}_linear", index, outputs, panelled_axis(spec.hidden, Split.HIDDEN))
        case Attention():
            yield from _attention_tensors(spec, half, index, hidden)
        case FeedForward():
            inner = panelled_axis(half.width, Split.FFN)
            yield from (Tensor(role, index, inner, hidden) for role in ("gate", "up"))
            yield Tensor("down", index, outputs, inner)
        case Mixture(width, experts):
            inner = panelled_axis(width, Split.FFN)
            yield Tensor("router", index, Axis(experts, round_up(experts, LANES)), hidden)
            yield Tensor("expert_gate", index, inner, hidden, experts)
            yield Tensor("expert_up", index, inner, hidden, experts)
            yield Tensor("expert_down", index, outputs, inner, experts)


def _attention_tensors(
    spec: ModelSpec, half: Attention, index: int, hidden: Axis
) -> Iterator[Tensor]:
    def heads(count: int, split: Split | None) -> Axis:
        # Each half of a head is padded by itself, so that rope's pairs stay half a head apart.
        return Axis(spec.head_dim // 2, spec.head_width // 2, 2 * count, split, spec.head_width)

    queries, keys = heads(half.heads, Split.HEADS), heads(half.kv_heads, Split.KV_HEADS)
    for role, rows in (("query", queries), ("key", keys), ("value", keys)):
        yield Tensor(role, index, rows, hidden)
        if spec.has_biases:
            yield Tensor(f"{role}_bias", index, rows)
    if spec.has_head_norms:
        yield from (Tensor(role, index, heads(1, None)) for role in ("query_norm", "key_norm"))
    yield Tensor("attention_output", index, output_axis(spec), queries)
