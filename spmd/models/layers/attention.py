"""Causal attention with grouped KV heads."""

from collections.abc import Iterator
from typing import Literal

from spmd.kernels import ops
from spmd.kernels.formats import BLOCK
from spmd.models.builder import Builder
from spmd.models.layers.base import CacheGroup, Layer
from spmd.models.rope import Rope
from spmd.models.tensors import Axis, Sensitivity, Tensor, round_up

PROJECTIONS = "query", "key", "value"


class Attention(Layer, frozen=True, kw_only=True, tag="attention"):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores, apart from the rope's gain
    rope: Rope | None
    window: int | None = None  # how many positions a token sees, its own included
    has_biases: bool = False  # on queries, keys and values
    has_output_bias: bool = False
    has_sinks: bool = False  # see `ops.Attend`
    qk_norm: Literal["per_head", "across_heads"] | None = None
    epsilon: float = 0.0  # of that norm
    has_gate: bool = False  # whether the result is multiplied by the sigmoid of a projection
    has_value_norm: bool = False  # whether a per-head norm takes the values too, with no weights
    values_from_keys: bool = False  # whether the keys' matrix gives the values too
    kv_layer: int | None = None  # an earlier layer, if it reads that one's cache and has no keys

    @property
    def queries_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def head_width(self) -> int:
        """A head as stored: padded with zeros to whole tiles."""
        return round_up(self.head_dim, BLOCK)

    @property
    def cache_group(self) -> CacheGroup:
        return CacheGroup(self.window)

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        queries, keys = self._axis(self.heads), self._axis(self.kv_heads, self.queries_per_kv)
        # Keys and values that many heads share are few, and vital.
        shared = Sensitivity.HIGH if 2 * keys.length <= hidden else Sensitivity.MEDIUM
        for role in self._projections:
            rows, sensitivity = (queries, Sensitivity.MEDIUM) if role == "query" else (keys, shared)
            yield Tensor(role, rows, Axis.whole(hidden), sensitivity)
            if self.has_biases:
                yield Tensor(f"{role}_bias", rows)
        if self.has_gate:
            yield Tensor("attention_gate", queries, Axis.whole(hidden))
        if self.qk_norm:
            one_head, is_shared = self._axis(1)._replace(unit=0), self.qk_norm == "per_head"
            yield Tensor("query_norm", one_head if is_shared else queries)
            if self.kv_layer is None:
                yield Tensor("key_norm", one_head if is_shared else keys)
        if self.has_sinks:
            yield Tensor("sinks", Axis(self.heads, self.heads, unit=1))
        yield Tensor("attention_output", Axis.of_strips(hidden), queries)
        if self.has_output_bias:
            yield Tensor("attention_output_bias", Axis.whole(hidden))

    def forward(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        projected = {role: b.column_parallel(x, role) for role in self._projections}
        queries, keys = b.with_every_row(projected["query"]), projected.get("key")
        values = projected.get("value", keys)
        gate = b.column_parallel(x, "attention_gate") if self.has_gate else None
        if keys and self.qk_norm == "across_heads":
            b.sharded_norm({"query_norm": queries, "key_norm": keys}, self.epsilon)
        attended = ops.Buffer("attended", queries.width)
        if heads := b.local_units("query"):
            cache = b.kv_cache(self.kv_heads, self.queries_per_kv, self.head_width, self.window)
            rotation = (self.rope or Rope(())).for_heads_of(self.head_width)
            biases, norm = self._biases(b), self._head_norm(b)
            b.emit(ops.RopeStore(queries, keys, values, cache, rotation, biases, norm))
            offset = heads.start % self.queries_per_kv
            sinks = b.weight("sinks") if self.has_sinks else None
            b.emit(
                ops.Attend(queries, cache, self.queries_per_kv, offset, self.scale, attended, sinks)
            )
            if gate:
                b.emit(ops.SigmoidGate(attended, gate))
        out = b.row_parallel(attended, "attention_output")
        if self.has_output_bias:  # after the ranks' results are summed, so that it counts once
            b.emit(ops.AddBias(out, b.weight("attention_output_bias")))
        return out

    def describe(self) -> str:
        window = f", window {self.window}" if self.window else ""
        rope = "" if self.rope else ", no rope"
        shared = "" if self.kv_layer is None else f" of layer {self.kv_layer}"
        return f"{self.heads} heads of {self.head_dim}, {self.kv_heads} KV{shared}{window}{rope}"

    @property
    def _projections(self) -> tuple[str, ...]:
        if self.kv_layer is not None:
            return ("query",)
        return ("query", "key") if self.values_from_keys else PROJECTIONS

    def _axis(self, heads: int, group: int = 1) -> Axis:
        # Each half of a head is padded by itself, so that rope's pairs stay half a head apart.
        return Axis(self.head_dim // 2, self.head_width // 2, 2 * heads, self.head_width, group)

    def _biases(self, b: Builder) -> tuple[str, ...] | None:
        return tuple(b.weight(f"{role}_bias") for role in PROJECTIONS) if self.has_biases else None

    def _head_norm(self, b: Builder) -> ops.HeadNorm | None:
        if self.qk_norm != "per_head":
            return None
        weights = b.weight("query_norm"), b.weight("key_norm") if self.kv_layer is None else None
        return ops.HeadNorm(*weights, self.head_dim, self.epsilon, self.has_value_norm)
