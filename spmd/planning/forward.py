"""The forward pass: one rank's Program, for every family, split and backend."""

import numpy as np

from spmd.io.spec import ModelSpec
from spmd.io.tensors import Split, ffn_axis, tensor_name, vocabulary_axis
from spmd.kernels import ops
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
        self.ops.append(ops.Embed("embedding", first_token, out) if held else ops.Clear(out))
        self._sum_over_ranks(out)

    def attention(self, layer: int) -> None:
        x = self._norm("attention_norm", layer)
        mixed = self._attend(x, layer) if self._shard.layers[layer][Split.HEADS] else None
        if layer == len(self._spec.layers) - 1:
            # Nothing from here on reaches the cache, so only rows with wanted logits go on.
            self._rows = Rows.OUTPUTS
            self._residual = self._keep_outputs(self._residual)
            mixed = mixed and self._keep_outputs(mixed)
        self._project(mixed, "attention_output", layer)

    def feed_forward(self, layer: int) -> None:
        x, inner = self._norm("ffn_norm", layer), None
        if units := len(self._shard.layers[layer][Split.FFN]):
            inner = self._buffer("inner", units * ffn_axis(self._spec.layers[layer].ffn.width).unit)
            gate, up = tensor_name("gate", layer), tensor_name("up", layer)
            self.ops.append(ops.GatedMatmul(x, gate, up, inner))
        self._project(inner, "down", layer)

    def logits(self) -> Buffer:
        x, unit = self._norm("final_norm"), vocabulary_axis(self._spec).unit
        widths = tuple(len(held) * unit for held in self._shard.vocabularies)
        own = self._buffer("own logits", widths[self._shard.rank])
        if own.width:
            self.ops.append(ops.Matmul(x, "embedding" if self._spec.tied else "output", own))
        if self._alone:
            return own
        logits = self._buffer("logits", sum(widths))
        self.ops.append(ops.AllGather(own, widths, logits))
        return logits

    def _attend(self, x: Buffer, layer: int) -> Buffer:
        share, width = self._shard.layers[layer], self._spec.head_width
        heads, kv_heads = share[Split.HEADS], share[Split.KV_HEADS]
        queries = self._matmul(x, "query", layer, len(heads) * width)
        keys = self._matmul(x, "key", layer, len(kv_heads) * width)
        values = self._matmul(x, "value", layer, len(kv_heads) * width)
        cache, mixed = ops.Cache(layer, len(kv_heads), width), self._buffer("mixed", queries.width)
        group, scale = self._spec.layers[layer].attention.group, self._spec.head_dim**-0.5
        self.ops.append(ops.RopeStore(queries, keys, values, cache))
        self.ops.append(ops.Attend(queries, cache, group, heads.start % group, scale, mixed))
        return mixed

    def _project(self, x: Buffer | None, role: str, layer: int) -> None:
        """Ends a branch: each rank multiplies its own columns, and the ranks sum the results."""
        out = self._branch = self._buffer("branch", self._spec.hidden)
        self.ops.append(ops.Matmul(x, tensor_name(role, layer), out) if x else ops.Clear(out))
        self._sum_over_ranks(out)

    def _sum_over_ranks(self, x: Buffer) -> None:
        if not self._alone:
            self.ops.append(ops.AllReduce(x))

    def _norm(self, role: str, layer: int | None = None) -> Buffer:
        out, weight = self._buffer("normed", self._spec.hidden), tensor_name(role, layer)
        self.ops.append(ops.AddNorm(self._residual, self._branch, weight, self._spec.epsilon, out))
        self._branch = None
        return out

    def _matmul(self, x: Buffer, role: str, layer: int, width: int) -> Buffer:
        out = self._buffer(role, width)
        self.ops.append(ops.Matmul(x, tensor_name(role, layer), out))
        return out

    def _keep_outputs(self, x: Buffer) -> Buffer:
        out = self._buffer(x.name, x.width)
        self.ops.append(ops.KeepOutputs(x, out))
        return out

    def _buffer(self, name: str, width: int) -> Buffer:
        return Buffer(name, width, self._rows)
