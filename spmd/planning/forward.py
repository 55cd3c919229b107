"""The forward pass: one rank's Program, for every family, split and backend."""

from collections.abc import Callable
from functools import partial

import numpy as np

from spmd.io.spec import Attention, FeedForward, Linear, Mixture, ModelSpec, round_up
from spmd.io.tensors import Split, panelled_axis, tensor_name, vocabulary_axis
from spmd.kernels import ops
from spmd.kernels.formats import LANES
from spmd.kernels.ops import Buffer, Rows
from spmd.planning.shard import Shard


def forward(spec: ModelSpec, shard: Shard) -> ops.Program:
    """Its result is the logits of the whole vocabulary, padded to a multiple of 16."""
    builder = _Builder(spec, shard)
    builder.embed()
    for layer in range(len(spec.layers)):
        builder.attention(layer)
        builder.feed_forward(layer)
    logits = builder.logits()
    frequencies = np.zeros(spec.head_width // 2)
    frequencies[: len(spec.frequencies)] = spec.frequencies
    return ops.Program(tuple(builder.ops), logits, frequencies)


class _Builder:
    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        self.ops: list[ops.Op] = []
        self._spec, self._shard = spec, shard
        self._alone = len(shard.vocabularies) == 1
        self._rows = Rows.TOKENS
        self._residual = self._buffer("residual", spec.hidden)
        self._branch: Buffer | None = None  # waits for the next norm to add it to the residual

    def embed(self) -> None:
        held, out = self._shard.vocabulary, self._residual
        first_token = held.start * vocabulary_axis(self._spec).unit
        embed = ops.Embed("embedding", first_token, out, self._spec.embedding_scale)
        self.ops.append(embed if held else ops.Clear(out))
        self._sum_over_ranks(out)

    def attention(self, layer: int) -> None:
        half, x = self._spec.layers[layer].attention, None
        if half:
            x = self._norm("attention_norm", layer)
        if x and isinstance(half, Attention):
            x = self._attend(x, half, layer) if self._shard.layers[layer][Split.HEADS] else None
        if layer == len(self._spec.layers) - 1:
            # Nothing from here on reaches the cache, so only rows with wanted logits go on.
            self._rows = Rows.OUTPUTS
            self._residual = self._copy(self._residual)
            self._branch, x = (each and self._copy(each) for each in (self._branch, x))
        if isinstance(half, Attention):
            self._project(x, "attention_output", layer)
        elif x:
            self._linear(x, "attention_linear", layer)

    def feed_forward(self, layer: int) -> None:
        if not (half := self._spec.layers[layer].ffn):
            return
        x = self._norm("ffn_norm", layer)
        if isinstance(half, Linear):
            self._linear(x, "ffn_linear", layer)
        elif not self._shard.layers[layer][Split.FFN]:
            self._project(None, "down", layer)
        else:
            self._gated(x, half, layer)

    def logits(self) -> Buffer:
        x = self._norm("final_norm", gain=self._spec.logit_scale)
        unit = vocabulary_axis(self._spec).unit
        widths = tuple(len(held) * unit for held in self._shard.vocabularies)
        own = self._buffer("own logits", widths[self._shard.rank])
        if own.width:
            self.ops.append(ops.Matmul(x, "embedding" if self._spec.tied else "output", own))
        if self._alone:
            return own
        logits = self._buffer("logits", sum(widths))
        self.ops.append(ops.AllGather(own, widths, logits))
        return logits

    def _attend(self, x: Buffer, half: Attention, layer: int) -> Buffer:
        spec, share, width = self._spec, self._shard.layers[layer], self._spec.head_width
        heads, kv_heads = share[Split.HEADS], share[Split.KV_HEADS]
        name = partial(tensor_name, layer=layer)
        queries = self._matmul(x, "query", layer, len(heads) * width)
        keys = self._matmul(x, "key", layer, len(kv_heads) * width)
        values = self._matmul(x, "value", layer, len(kv_heads) * width)
        cache, mixed = ops.Cache(layer, len(kv_heads), width), self._buffer("mixed", queries.width)
        biases = norm = None
        if spec.has_biases:
            biases = name("query_bias"), name("key_bias"), name("value_bias")
        if spec.has_head_norms:
            norm = ops.HeadNorm(name("query_norm"), name("key_norm"), spec.head_dim, spec.epsilon)
        skew, scale = heads.start % half.group, spec.attention_scale
        self.ops.append(ops.RopeStore(queries, keys, values, cache, biases, norm))
        self.ops.append(ops.Attend(queries, cache, half.group, skew, scale, mixed, half.window))
        return mixed

    def _gated(self, x: Buffer, half: FeedForward | Mixture, layer: int) -> None:
        """Ranks split a plain FFN, and each expert of a mixture, by its inner columns."""
        unit, name = panelled_axis(half.width, Split.FFN).unit, partial(tensor_name, layer=layer)
        width = len(self._shard.layers[layer][Split.FFN]) * unit
        if isinstance(half, FeedForward):
            inner = self._buffer("inner", width)
            self.ops.append(ops.GatedMatmul(x, name("gate"), name("up"), inner))
            self._project(inner, "down", layer)
            return
        scores = self._matmul(x, "router", layer, round_up(half.experts, LANES))
        routing = half.experts, half.active, half.renormalise
        weights = name("expert_gate"), name("expert_up"), name("expert_down")
        self._end_branch(lambda out: ops.Experts(x, scores, *routing, *weights, width, unit, out))

    def _linear(self, x: Buffer, role: str, layer: int) -> None:
        held = self._shard.layers[layer][Split.HIDDEN]
        unit = panelled_axis(x.width, Split.HIDDEN).unit
        own = self._buffer("own columns", len(held) * unit)
        if held:
            self.ops.append(ops.Copy(x, own, held.start * unit))
        self._project(own if held else None, role, layer)

    def _project(self, x: Buffer | None, role: str, layer: int) -> None:
        weight = tensor_name(role, layer)
        self._end_branch(lambda out: ops.Matmul(x, weight, out) if x else ops.Clear(out))

    def _end_branch(self, last_op: Callable[[Buffer], ops.Op]) -> None:
        """Each rank has multiplied its own columns, and the ranks sum the results."""
        self._branch = self._buffer("branch", self._spec.hidden)
        self.ops.append(last_op(self._branch))
        self._sum_over_ranks(self._branch)

    def _sum_over_ranks(self, x: Buffer) -> None:
        if not self._alone:
            self.ops.append(ops.AllReduce(x))

    def _norm(self, role: str, layer: int | None = None, gain: float = 1.0) -> Buffer:
        spec, out = self._spec, self._buffer("normed", self._spec.hidden)
        inputs = self._residual, self._branch, tensor_name(role, layer)
        self.ops.append(ops.AddNorm(*inputs, spec.epsilon, out, spec.branch_scale, gain))
        self._branch = None
        return out

    def _matmul(self, x: Buffer, role: str, layer: int, width: int) -> Buffer:
        out = self._buffer(role, width)
        self.ops.append(ops.Matmul(x, tensor_name(role, layer), out))
        return out

    def _copy(self, x: Buffer) -> Buffer:
        out = self._buffer(x.name, x.width)
        self.ops.append(ops.Copy(x, out))
        return out

    def _buffer(self, name: str, width: int) -> Buffer:
        return Buffer(name, width, self._rows)
