"""Building one rank's Program: the layers' ops on its shard, with collectives between them.

Only this file knows how a matmul is split, what `--exact` changes, and what mixed devices need.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from spmd.kernels import ops
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import BLOCK, IntegerFormat
from spmd.kernels.ops import Buffer, Rows
from spmd.models.builder import Routing
from spmd.models.layers.base import CacheGroup
from spmd.models.spec import EMBEDDING
from spmd.models.tensors import Tensor, round_up
from spmd.parallel.context_parallel import ContextGroup
from spmd.parallel.shard import Shard


def build_program(shard: Shard) -> ops.Program:
    """In the last stage, its result is the logits of the rank's own part of the vocabulary."""
    builder = _Builder(shard)
    if not shard.embeds:
        for buffer in builder.carried(shard.stage.first_sublayer):
            builder.emit(ops.Receive(buffer, shard.source))
    logits = [builder.build(index) for index in shard.sublayers][-1]
    if not shard.has_logits and shard.targets:
        for buffer in builder.carried(shard.stage.last_sublayer + 1):
            builder.emit(ops.Send(buffer, shard.targets))
    result = logits or Buffer("logits", 0, Rows.OUTPUTS)
    return ops.Program(tuple(builder.ops), result, builder.hidden)


def sublayer_ops(shard: Shard, index: int) -> list[ops.Op]:
    """One sublayer of `build_program`, for the planner to price."""
    builder = _Builder(shard)
    builder.build(index)
    return builder.ops


class _Builder:
    """See `spmd.models.builder.Builder` for what each method means."""

    def __init__(self, shard: Shard) -> None:
        self.ops: list[ops.Op] = []
        self._shard, self._spec = shard, shard.header.spec
        self._is_alone = len(shard.stage.ranks) == 1
        self._gathers = shard.plan.exact and not self._is_alone
        # An MTP head has a cache too, which needs the final hidden state of every row.
        lm_head = self._spec.sublayer_count - 1
        self._drops_rows_at = lm_head if shard.feeds_mtp else self._spec.last_caching_sublayer
        is_past_it = shard.stage.first_sublayer > self._drops_rows_at
        self._rows = Rows.OUTPUTS if is_past_it else Rows.TOKENS
        self.residual = self.buffer("residual", self._spec.hidden)
        self.hidden: Buffer | None = None
        self._index, self._tensors = EMBEDDING, dict[str, Tensor]()
        self._context_groups: dict[ops.Cache, ContextGroup] = {}

    def build(self, index: int) -> Buffer | None:
        """Emits a sublayer. Only the LM head returns anything."""
        self._index = index
        self._tensors = {each.role: each for each in self._shard.header.sublayer_tensors(index)}
        sublayer = self._spec.sublayer(index)
        result = sublayer.forward(self) if sublayer else None
        self._drop_unwanted_rows()
        return result

    def carried(self, cut: int) -> list[Buffer]:
        """What a stage that starts with this sublayer needs from the stage before."""
        return [self.residual, *self._spec.carried(cut)]

    @property
    def layer(self) -> int:
        return self._index // 2

    def emit(self, op: ops.Op) -> None:
        match self.ops[-1:], op:
            case [ops.Add() as add], ops.AddNorm(branch=None) as norm if add.out == norm.residual:
                self.ops[-1] = replace(norm, branch=add.branch, branch_scale=add.branch_scale)
            case _, ops.Attend() as attend if attend.cache.shard.is_split:
                self.ops += self._context_groups[attend.cache].attention(attend)
            case _:
                self.ops.append(op)

    def buffer(self, name: str, width: int) -> Buffer:
        return Buffer(name, width, self._rows)

    def with_every_row(self, x: Buffer) -> Buffer:
        out = replace(x, rows=Rows.TOKENS)
        if x != out and x.width:
            self.emit(ops.Copy(x, out))
        return out

    def weight(self, role: str) -> str:
        return self._tensors[role].name

    def local_units(self, role: str) -> range:
        return self._shard.units(self._tensors[role].rows)

    def kv_cache(
        self,
        kv_heads: int,
        queries_per_kv: int,
        head_width: int,
        window: int | None,
        latent_width: int = 0,
    ) -> ops.Cache:
        shard, group = self._shard, self._spec.cache_groups.index(CacheGroup(window))
        heads = len(shard.grouped_units(kv_heads, queries_per_kv))
        layer = self._spec.kv_layer(self.layer)
        cache = ops.Cache(
            layer,
            heads,
            head_width,
            shard.quantizes_cache,
            window,
            group,
            latent_width=latent_width,
        )
        # A window's cache is small, so its copies cost less than the syncs would.
        if not window and (sharers := ContextGroup.of(shard, kv_heads, queries_per_kv)):
            cache = replace(cache, shard=sharers.pages)
            self._context_groups[cache] = sharers
        return cache

    def embed(self, role: str, scale: float, out: Buffer) -> None:
        table, held = self._tensors[role], self.local_units(role)
        lookup = ops.Embed(table.name, held.start * table.rows.unit, out, scale)
        self.emit(lookup if held else ops.Clear(out))
        self._all_reduce(out, is_precise=True)

    def column_parallel(self, x: Buffer, role: str) -> Buffer:
        out = self._local_output(role, role)
        if out.width:
            self.emit(ops.Matmul(x, self.weight(role), out))
        return out

    def gated_column_parallel(
        self,
        x: Buffer,
        gate: str,
        up: str,
        activation: ops.Activation,
        routing: Routing | None = None,
        limit: float | None = None,
        biases: tuple[str, str] | None = None,
    ) -> Buffer:
        out, weights = self._local_output("inner", gate), (self.weight(gate), self.weight(up))
        gating = activation, limit or math.inf
        if not routing:
            if out.width:
                self.emit(ops.GatedMatmul(x, *weights, out, *gating))
            return out
        tensor, experts = self._tensors[gate], self._experts(gate, routing)
        first = self.local_units(gate).start * tensor.rows.unit
        if self._shard.plan.whole_experts:
            first, out = 0, replace(out, width=tensor.rows.length if experts.held else 0)
        out = replace(out, slots=routing.active)
        own = None
        if biases:
            own = ops.GatedBiases(
                self.weight(biases[0]), self.weight(biases[1]), tensor.rows.length, first
            )
        if out.width:
            self.emit(
                ops.ExpertGatedMatmul(x, experts, *weights, tensor.interleave, out, *gating, own)
            )
        return out

    def row_parallel(
        self, x: Buffer, role: str, routing: Routing | None = None, input_is_parallel: bool = True
    ) -> Buffer:
        partial = self.partial_results(x, role, routing, "branch", input_is_parallel)
        return self.reduce_results(partial, role)

    def partial_results(
        self,
        x: Buffer,
        role: str,
        routing: Routing | None = None,
        name: str = "branch",
        input_is_parallel: bool = True,
    ) -> Buffer:
        tensor = self._tensors[role]
        assert tensor.columns
        x = self._drop_unwanted_rows(x) or x
        out = self.buffer(name, tensor.rows.length)
        if self._gathers:  # each rank computes some whole results, so that no sum crosses ranks
            x = self._gather_columns(x, tensor) if input_is_parallel else x
            out = self._local_output(f"own {name}", role)
        elif not input_is_parallel:
            held, unit = self._shard.units(tensor.columns), tensor.columns.unit
            whole, x = x, self.buffer("own columns", len(held) * unit)
            self.emit(ops.Copy(whole, x, held.start * unit))
        if not out.width:
            return out
        if not x.width:
            self.emit(ops.Clear(out))
        elif routing:
            experts = self._experts(role, routing)
            self.emit(ops.ExpertMatmul(x, experts, tensor.name, routing.weights, out))
        else:
            self.emit(ops.Matmul(x, tensor.name, out))
        return out

    def reduce_results(self, partial: Buffer, role: str) -> Buffer:
        if not self._gathers:
            self._all_reduce(partial)
            return partial
        rows = self._tensors[role].rows
        out = self.buffer(partial.name.removeprefix("own "), rows.length)
        self.emit(ops.AllGather(partial, self._shard.widths(rows), out))
        return out

    def reduce_together(self, partials: Mapping[str, Buffer]) -> list[Buffer]:
        if self._gathers or self._is_alone:
            return [self.reduce_results(partial, role) for role, partial in partials.items()]
        *starts, width = accumulate((each.width for each in partials.values()), initial=0)
        joined = self.buffer("joined branches", width)
        placed = list(zip(partials.values(), starts, strict=True))
        self.ops += [ops.Copy(each, joined, first_out_column=start) for each, start in placed]
        self._all_reduce(joined)
        self.ops += [ops.Copy(joined, each, start) for each, start in placed]
        return list(partials.values())

    def local(self, x: Buffer, role: str) -> Buffer:
        out = self.buffer(role, self._tensors[role].rows.length)
        self.emit(ops.Matmul(x, self.weight(role), out))
        return out

    def replicated(self, x: Buffer, role: str) -> Buffer:
        shard, out = self._shard, self.buffer(role, self._tensors[role].rows.length)
        if not shard.is_heterogeneous:
            return self.local(x, role)
        # These ranks round differently, so the first computes it for all.
        own = self.buffer(f"own {role}", out.width if shard.member == 0 else 0)
        if own.width:
            self.emit(ops.Matmul(x, self.weight(role), own))
        self.emit(ops.AllGather(own, (out.width, *[0] * (len(shard.stage.ranks) - 1)), out))
        return out

    def logits(self, hidden: Buffer, role: str) -> Buffer:
        self.hidden = hidden
        return self.column_parallel(self._drop_unwanted_rows(hidden) or hidden, role)

    def sharded_norm(self, inputs: Mapping[str, Buffer], epsilon: float) -> None:
        """Each unit's sum of squares has a column that one rank fills, so adding them is exact."""
        axes = [self._tensors[role].rows for role in inputs]
        squares = self.buffer("squares", round_up(sum(axis.units for axis in axes), BLOCK))
        self.emit(ops.Clear(squares))
        first, norms = 0, []
        for (role, x), axis in zip(inputs.items(), axes, strict=True):
            held, owned = self._shard.units(axis), self._shard.owned_units(axis)
            if owned:
                counted = range(owned.start - held.start, owned.stop - held.start)
                self.emit(ops.SumSquares(x, axis.unit, counted, squares, first + owned.start))
            if held:
                columns, size = range(first, first + axis.units), axis.source_length
                norms.append(ops.ShardedNorm(x, self.weight(role), squares, columns, size, epsilon))
            first += axis.units
        self._all_reduce(squares, is_precise=True)
        self.ops += norms

    def _all_reduce(self, x: Buffer, is_precise: bool = False) -> None:
        if not self._is_alone:
            self.emit(ops.AllReduce(x, is_precise))

    def _local_output(self, name: str, role: str) -> Buffer:
        return self.buffer(name, len(self.local_units(role)) * self._tensors[role].rows.unit)

    def _experts(self, role: str, routing: Routing) -> ops.Experts:
        count = self._tensors[role].experts
        return ops.Experts(count, routing.active, self._shard.experts(count), routing.ids)

    def _gather_columns(self, own: Buffer, tensor: Tensor) -> Buffer:
        assert tensor.columns
        whole = replace(own, name=f"whole {own.name}", width=tensor.columns.length)
        is_quantized = isinstance(FORMATS[self._shard.header.formats[tensor.name]], IntegerFormat)
        self.emit(ops.AllGather(own, self._shard.widths(tensor.columns), whole, is_quantized))
        return whole

    def _drop_unwanted_rows(self, x: Buffer | None = None) -> Buffer | None:
        """Once no cache needs other rows, cuts the residual and `x` down to the output rows."""
        if self._rows is Rows.OUTPUTS:
            return self._copy(x) if x and x.rows is Rows.TOKENS else x
        if self._index != self._drops_rows_at:
            return x
        self._rows, is_residual = Rows.OUTPUTS, x == self.residual
        self.residual = self._copy(self.residual)
        return self.residual if is_residual else x and self._copy(x)

    def _copy(self, x: Buffer) -> Buffer:
        out = self.buffer(x.name, x.width)
        self.emit(ops.Copy(x, out))
        return out
