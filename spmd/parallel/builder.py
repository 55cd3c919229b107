"""The forward pass: one rank's Program, for every family, split and backend."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from spmd.io.spec import Attention, FeedForward, Linear, Mixture, round_up
from spmd.io.tensors import Axis, Split, output_axis, panelled_axis, tensor_name, vocabulary_axis
from spmd.kernels import ops
from spmd.kernels.formats import FORMATS, LANES, IntegerFormat
from spmd.kernels.ops import Buffer, Rows
from spmd.parallel.shard import EMBEDDING, Shard


def forward(shard: Shard, formats: Mapping[str, str]) -> ops.Program:
    """In the last stage, its result is the logits of the rank's own part of the vocabulary."""
    spec, builder = shard.spec, _Builder(shard, formats)
    if shard.embeds:
        builder.embed()
    else:
        builder.receive()
    for block in shard.stage.blocks[: -1 if shard.has_logits else None]:
        builder.half_layer(block)
    result = builder.logits() if shard.has_logits else builder.send()
    frequencies = np.zeros(spec.head_width // 2)
    frequencies[: len(spec.frequencies)] = spec.frequencies
    return ops.Program(tuple(builder.ops), result, frequencies)


def block_ops(shard: Shard, formats: Mapping[str, str], block: int) -> list[ops.Op]:
    """One block of `forward`, for the planner to price."""
    builder = _Builder(shard, formats)
    if block == EMBEDDING:
        builder.embed()
    elif block == shard.spec.blocks - 1:
        builder.logits()
    else:
        builder.half_layer(block)
    return builder.ops


class _Builder:
    def __init__(self, shard: Shard, formats: Mapping[str, str]) -> None:
        self.ops: list[ops.Op] = []
        self._spec, self._shard, self._formats = shard.spec, shard, formats
        self._alone = len(shard.stage.ranks) == 1
        self._gathers = shard.plan.exact and not self._alone
        is_past_caches = shard.stage.first_block >= 2 * len(shard.spec.layers) - 1
        self._rows = Rows.OUTPUTS if is_past_caches else Rows.TOKENS
        self._residual = self._buffer("residual", shard.spec.hidden)
        self._branch: Buffer | None = None  # waits for the next norm to add it to the residual

    def embed(self) -> None:
        axis, out = vocabulary_axis(self._spec), self._residual
        held = self._shard.held(axis.units)
        embed = ops.Embed("embedding", held.start * axis.unit, out, self._spec.embedding_scale)
        self.ops.append(embed if held else ops.Clear(out))
        if not self._alone:
            self.ops.append(ops.AllReduce(out, is_precise=True))

    def receive(self) -> None:
        self.ops.append(ops.Receive(self._residual, self._shard.source))

    def send(self) -> Buffer:
        if self._branch:
            self.ops.append(ops.Add(self._branch, self._residual, self._spec.branch_scale))
        if self._shard.targets:
            self.ops.append(ops.Send(self._residual, self._shard.targets))
        return Buffer("logits", 0, Rows.OUTPUTS)

    def half_layer(self, block: int) -> None:
        (self._feed_forward if block % 2 else self._attention)(block // 2)

    def _attention(self, layer: int) -> None:
        half, x = self._spec.layers[layer].attention, None
        if half:
            x = self._norm("attention_norm", layer)
        if x and isinstance(half, Attention):
            x = self._attend(x, half, layer)
        if layer == len(self._spec.layers) - 1:
            # Nothing from here on reaches the cache, so only rows with wanted logits go on.
            self._rows = Rows.OUTPUTS
            self._residual = self._copy(self._residual)
            self._branch, x = (each and self._copy(each) for each in (self._branch, x))
        if x and isinstance(half, Attention):
            width = self._spec.head_width
            heads = Axis(width, width, half.heads, Split.HEADS, width)
            self._project(x, heads, tensor_name("attention_output", layer))
        elif x:
            self._linear(x, tensor_name("attention_linear", layer))

    def _feed_forward(self, layer: int) -> None:
        if not (half := self._spec.layers[layer].ffn):
            return
        x = self._norm("ffn_norm", layer)
        if isinstance(half, Linear):
            self._linear(x, tensor_name("ffn_linear", layer))
        elif isinstance(half, FeedForward):
            self._gated(x, half, layer)
        else:
            self._mixture(x, half, layer)

    def logits(self) -> Buffer:
        x = self._norm("final_norm", gain=self._spec.logit_scale)
        own = self._own("logits", vocabulary_axis(self._spec))
        if own.width:
            self.ops.append(ops.Matmul(x, "embedding" if self._spec.tied else "output", own))
        return own

    def _attend(self, x: Buffer, half: Attention, layer: int) -> Buffer:
        spec, width = self._spec, self._spec.head_width
        heads, kv_heads = self._shard.held(half.heads), self._shard.kv_heads(half)
        mixed, name = self._buffer("mixed", len(heads) * width), partial(tensor_name, layer=layer)
        if not heads:
            return mixed
        queries = self._matmul(x, "query", layer, mixed.width)
        keys = self._matmul(x, "key", layer, len(kv_heads) * width)
        values = self._matmul(x, "value", layer, len(kv_heads) * width)
        cache = ops.Cache(layer, len(kv_heads), width, self._shard.quantises_cache)
        biases = norm = None
        if spec.has_biases:
            biases = name("query_bias"), name("key_bias"), name("value_bias")
        if spec.has_head_norms:
            norm = ops.HeadNorm(name("query_norm"), name("key_norm"), spec.head_dim, spec.epsilon)
        skew, scale = heads.start % half.group, spec.attention_scale
        self.ops.append(ops.RopeStore(queries, keys, values, cache, biases, norm))
        self.ops.append(ops.Attend(queries, cache, half.group, skew, scale, mixed, half.window))
        return mixed

    def _gated(self, x: Buffer, half: FeedForward, layer: int) -> None:
        axis, name = panelled_axis(half.width, Split.FFN), partial(tensor_name, layer=layer)
        inner = self._own("inner", axis)
        if inner.width:
            self.ops.append(ops.GatedMatmul(x, name("gate"), name("up"), inner))
        self._project(inner, axis, name("down"))

    def _mixture(self, x: Buffer, half: Mixture, layer: int) -> None:
        axis, name = panelled_axis(half.width, Split.FFN), partial(tensor_name, layer=layer)
        held, inner = (
            self._shard.experts(half),
            replace(self._own("inner", axis), slots=half.active),
        )
        if self._shard.plan.whole_experts:
            inner = replace(inner, width=axis.length if held else 0)
        experts = ops.Experts(half.experts, half.active, half.renormalise, held)
        scores = self._scores(x, layer, round_up(half.experts, LANES))
        gated = name("expert_gate"), name("expert_up")
        self.ops.append(ops.Dispatch(x, scores, experts, *gated, axis.unit, inner))
        down = name("expert_down")
        inputs = self._inputs(inner, axis, down)
        self._end_branch(inputs, lambda x, out: ops.Combine(x, experts, down, out))

    def _scores(self, x: Buffer, layer: int, width: int) -> Buffer:
        """Ranks must pick the same experts. If their bits may differ, the first scores for all."""
        if not self._shard.is_heterogeneous:
            return self._matmul(x, "router", layer, width)
        widths = width, *[0] * (len(self._shard.stage.ranks) - 1)
        scores = self._buffer("scores", width)
        is_first = self._shard.member == 0
        own = self._matmul(x, "router", layer, width) if is_first else self._buffer("router", 0)
        self.ops.append(ops.AllGather(own, widths, scores))
        return scores

    def _linear(self, x: Buffer, weight: str) -> None:
        if not self._gathers:
            axis = panelled_axis(x.width, Split.HIDDEN)
            whole, x = x, self._own("own columns", axis)
            self.ops.append(ops.Copy(whole, x, self._shard.held(axis.units).start * axis.unit))
        self._end_branch(x, lambda x, out: ops.Matmul(x, weight, out))

    def _project(self, own: Buffer, axis: Axis, weight: str) -> None:
        inputs = self._inputs(own, axis, weight)
        self._end_branch(inputs, lambda x, out: ops.Matmul(x, weight, out))

    def _inputs(self, own: Buffer, axis: Axis, weight: str) -> Buffer:
        """What a rank multiplies by its part of `weight`: its own columns, or if exact, all."""
        if not self._gathers:
            return own
        whole = replace(own, name=f"whole {own.name}", width=axis.length)
        is_quantised = isinstance(FORMATS[self._formats[weight]], IntegerFormat)
        self.ops.append(ops.AllGather(own, self._shard.widths(axis), whole, is_quantised))
        return whole

    def _end_branch(self, x: Buffer, multiply: Callable[[Buffer, Buffer], ops.Op]) -> None:
        """Ranks sum their products; or if exact, each has some of the results to join."""
        self._branch = branch = self._buffer("branch", self._spec.hidden)
        if self._gathers:
            outputs = output_axis(self._spec)
            own = self._own("own branch", outputs)
            if own.width:
                self.ops.append(multiply(x, own))
            self.ops.append(ops.AllGather(own, self._shard.widths(outputs), branch))
            return
        self.ops.append(multiply(x, branch) if x.width else ops.Clear(branch))
        if not self._alone:
            self.ops.append(ops.AllReduce(branch))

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

    def _own(self, name: str, axis: Axis) -> Buffer:
        return self._buffer(name, len(self._shard.held(axis.units)) * axis.unit)

    def _buffer(self, name: str, width: int) -> Buffer:
        return Buffer(name, width, self._rows)
