"""Gated DeltaNet: linear attention, which keeps a recurrent state in place of a KV cache.

Ranks split it by value heads. Like a KV head, a key head is on every rank that uses it.
"""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.kernels.formats import BLOCK, LANES
from spmd.models.builder import Builder
from spmd.models.layers.base import Layer
from spmd.models.tensors import Axis, Sensitivity, Tensor, round_up

CONVOLVED = "delta_query", "delta_key", "delta_value"


class GatedDeltaNet(Layer, frozen=True, kw_only=True, tag="gated_delta_net"):
    key_heads: int
    value_heads: int  # consecutive ones share a key head
    key_dim: int
    value_dim: int
    conv_taps: int
    epsilon: float  # of the norm of each head's result

    @property
    def is_recurrent(self) -> bool:
        return True

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        inputs, keys, values = Axis.whole(hidden), self._keys, self._values
        for role, rows in zip(CONVOLVED, (keys, keys, values), strict=True):
            yield Tensor(role, rows, inputs)
            taps = self.conv_taps  # its values are [head, tap, channel]
            conv = rows._replace(parts=rows.parts * taps, unit=rows.unit * taps)
            yield Tensor(f"{role}_conv", conv)
        yield Tensor("delta_gate", values, inputs)
        # One row for each head is too little to split. Their errors compound over the tokens.
        per_head = Axis(self.value_heads, round_up(self.value_heads, LANES))
        yield Tensor("delta_beta", per_head, inputs, Sensitivity.HIGHEST)
        yield Tensor("delta_decay", per_head, inputs, Sensitivity.HIGHEST)
        yield Tensor("decay_bias", per_head)
        yield Tensor("decay_rate", per_head)  # -exp(A_log)
        yield Tensor("delta_norm", Axis(values.size, values.padded))
        yield Tensor("delta_output", Axis.of_strips(hidden), values)

    def forward(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        queries, keys, values, gate = (b.column_parallel(x, r) for r in (*CONVOLVED, "delta_gate"))
        out = b.buffer("attended", values.width)
        if heads := b.local_units("delta_value"):
            key_width, value_width = self._keys.padded, self._values.padded
            beta, decay = b.local(x, "delta_beta"), b.local(x, "delta_decay")
            b.emit(ops.Decay(decay, b.weight("decay_bias"), b.weight("decay_rate")))
            widths = key_width, key_width, value_width
            for role, each, width in zip(CONVOLVED, (queries, keys, values), widths, strict=True):
                b.emit(ops.CausalConv(each, b.weight(f"{role}_conv"), width, self.conv_taps))
            rule = ops.DeltaRule(
                name=b.weight("delta_value"),
                queries=queries,
                keys=keys,
                values=values,
                decay=decay,
                beta=beta,
                key_width=key_width,
                value_width=value_width,
                group=self._keys.group,
                head_offset=heads.start % self._keys.group,
                first_gate=heads.start,
                decays_per_channel=False,
                scale=self.key_dim**-0.5,
                out=out,
            )
            b.emit(rule)
            norm = b.weight("delta_norm"), value_width, self.value_dim, self.epsilon
            b.emit(ops.GatedNorm(out, gate, *norm))
        return b.row_parallel(out, "delta_output")

    def describe(self) -> str:
        heads = f"{self.value_heads} value heads of {self.value_dim}"
        return f"gated delta rule, {heads}, {self.key_heads} key heads of {self.key_dim}"

    @property
    def _keys(self) -> Axis:
        return _heads(self.key_heads, self.key_dim, self.value_heads // self.key_heads)

    @property
    def _values(self) -> Axis:
        return _heads(self.value_heads, self.value_dim)


def _heads(count: int, size: int, group: int = 1) -> Axis:
    width = round_up(size, BLOCK)
    return Axis(size, width, count, width, group)
