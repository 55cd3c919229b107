"""Lowers ops to calls of the CPU kernels."""

from typing import Any, NamedTuple

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT
from spmd.kernels.calls import ALL_ROWS, PlannedCall, transfer_calls
from spmd.kernels.communicator import Channel
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.workspace import Activations, Grouping, Workspace
from spmd.kernels.formats import BLOCK, F16, INT8, LANES, IntegerFormat, Matrix
from spmd.kernels.runtime.abi import Kernel, LongPtr, pointer, record


class Slots(NamedTuple):
    """An MoE layer works on slots: a copy of a row for each of its experts, sorted by expert."""

    slots: LongPtr
    sources: LongPtr
    grouping: Grouping


def native(function: str, *constants: Any) -> Kernel:
    return Kernel(f"spmd.kernels.cpu.native.{function}", constants)


class Lowering:
    def __init__(self, program: ops.Program, workspace: Workspace, channel: Channel | None) -> None:
        self.calls: list[PlannedCall] = []
        self.scratch_bytes = abi.MIN_SCRATCH_BYTES
        self._workspace, self._inputs, self._channel = workspace, workspace.inputs, channel
        # The last quantisation of activations, while only matmuls of it have followed.
        self._quantized: abi.QuantizeArgs | None = None
        self._multiplied: Activations | None = None  # the last call's input, if it is a matmul
        self._elementwise: tuple[LongPtr, int] | None = None  # the last call's rows and width
        self._changed: list[ops.Buffer] = []  # by the last calls, if they touched nothing else
        self._sorted: ops.Experts | None = None  # whose slots are up to date
        for self._op in program.ops:
            self._lower(self._op)

    def _add(self, kernel: Kernel, args: Any, grain: int = abi.ROW_GRAIN, units: int = 1) -> None:
        """Every argument record starts with the count that its tasks are cut from."""
        self.calls.append(PlannedCall(self._op, kernel, record(args), args[0], grain, units))
        self._forget_last_call()

    def _forget_last_call(self) -> None:
        self._quantized, self._multiplied, self._elementwise, self._changed = None, None, None, []

    def _add_elementwise(self, kernel: Kernel, args: Any, width: int, head_width: int = 1) -> None:
        """Such calls are fused while their tasks are alike, which a head cut in two is not."""
        shape = (args.rows, width) if abi.TASK_COLUMNS % head_width == 0 else None
        if shape and shape == self._elementwise:
            self.calls[-1] = self.calls[-1]._replace(fuses=True)
        self._add(kernel, args, 1, _row_tasks(width))
        self._elementwise = shape

    def _add_in_place(self, x: ops.Buffer, kernel: Kernel, args: Any, *tasks: int) -> None:
        """Such calls need no barrier between them while their buffers differ."""
        beside = [] if x in self._changed else self._changed
        if beside:
            self._overlap_last_call()
        self._add(kernel, args, *tasks)
        self._changed = [*beside, x]

    def _overlap_last_call(self) -> None:
        self.calls[-1] = self.calls[-1]._replace(overlaps=True)

    def _lower(self, op: ops.Op) -> None:
        buffer_of = self._workspace.buffer
        match op:
            case ops.Embed():
                self._embed(op, buffer_of(op.out))
            case ops.Clear():
                out = buffer_of(op.out)
                self._add(native("rowwise:clear"), abi.ClearArgs(out.rows, out.at, out.width))
            case ops.Add():
                out = buffer_of(op.out)
                args = abi.AddArgs(
                    out.rows, buffer_of(op.branch).at, op.branch_scale, out.at, out.width
                )
                self._add_elementwise(native("rowwise:add"), args, out.width)
            case ops.AddNorm():
                self._add_norm(op, buffer_of(op.out))
            case ops.Matmul():
                self._matmul(buffer_of(op.x), op.weight, buffer_of(op.out))
            case ops.GatedMatmul():
                self._gated_matmul(op, buffer_of(op.x), buffer_of(op.out))
            case ops.SumSquares():
                self._sum_squares(op)
            case ops.ShardedNorm():
                self._sharded_norm(op, buffer_of(op.x))
            case ops.Route():
                self._route(op)
            case ops.ExpertGatedMatmul():
                self._expert_gated_matmul(op, buffer_of(op.x))
            case ops.ExpertMatmul():
                self._expert_matmul(op, buffer_of(op.out))
            case ops.RopeStore():
                self._rope_store(op, buffer_of(op.queries))
            case ops.Attend():
                self._attend(op)
            case ops.SigmoidGate():
                self._sigmoid_gate(op, buffer_of(op.x), buffer_of(op.gate))
            case ops.GatedNorm():
                self._gated_norm(op, buffer_of(op.x))
            case ops.CausalConv():
                self._causal_conv(op)
            case ops.Decay():
                self._decay(op, buffer_of(op.x))
            case ops.DeltaRule():
                self._delta_rule(op)
            case ops.Copy():
                self._copy(op)
            case _:
                self._transfer(op, buffer_of(op.x).rows)

    def _transfer(self, op: ops.Collective, rows: LongPtr) -> None:
        assert self._channel, "a program with collectives needs a communicator"
        self.calls += transfer_calls(op, rows, self._channel, self._workspace.memory)
        self._forget_last_call()

    def _embed(self, op: ops.Embed, out: Activations) -> None:
        table = self._workspace.matrix(op.table, out.width)
        args = abi.EmbedArgs(
            rows=out.rows,
            tokens=pointer(self._inputs.tokens),
            table=pointer(table.data),
            supers=_supers(table)[0],
            supers_strip_step=_supers(table)[1],
            supers_column_step=_supers(table)[2],
            first_token=op.first_token,
            token_count=table.rows,
            scale=op.scale,
            out=out.at,
            width=out.width,
        )
        self._add_elementwise(native("rowwise:embed", table.format.constants), args, out.width)

    def _add_norm(self, op: ops.AddNorm, out: Activations) -> None:
        workspace, x = self._workspace, self._workspace.buffer(op.residual).at
        branch = (workspace.buffer(op.branch).at, op.branch_scale) if op.branch else (x, 0.0)
        squares = workspace.temporary("squares", 1, out.grouping).at
        sums = abi.AddSquaresArgs(out.rows, x, *branch, out.width, squares)
        self._add(native("rowwise:add_squares"), sums)
        args = abi.NormArgs(
            rows=out.rows,
            x=x,
            width=out.width,
            weight=workspace.vector(op.weight, out.width),
            squares=squares,
            squares_width=1,
            columns=1,
            size=out.width,
            epsilon=op.epsilon,
            gain=op.gain,
            out=out.at,
        )
        self._add_elementwise(native("rowwise:norm"), args, out.width)

    def _copy(self, op: ops.Copy) -> None:
        memory, inputs = self._workspace.memory, self._inputs
        sources = inputs.every_row if op.x.rows is op.out.rows else inputs.output_rows
        x = pointer(memory(op.x)[:, op.first_column :]), op.x.width, pointer(sources)
        out = pointer(memory(op.out)[:, op.first_out_column :]), op.out.width
        rows = self._workspace.buffer(op.out).rows
        args = abi.CopyArgs(rows, *x, *out, op.columns)
        self._add(native("rowwise:copy"), args, 1, _row_tasks(op.columns))  # it moves columns

    def _matmul(self, x: Activations, weight: str, out: Activations, interleave: int = 0) -> None:
        grouping, strips = x.grouping, out.width // LANES
        matrix = self._workspace.matrix(weight, x.width, out.width * grouping.experts)
        format = matrix.format
        quantized = self._quantize(x, format) if isinstance(format, IntegerFormat) else None
        source: Any = quantized.out if quantized else x.at
        args = abi.MatmulArgs(
            grouping.group_count,
            grouping.groups,
            source,
            out.at,
            pointer(matrix.data),
            *_supers(matrix),
            super_offset=matrix.super_offset,
            panels=len(matrix.data),
            panel_step=matrix.data.strides[0],
            run_tiles=matrix.panel_width // BLOCK,
            strips=strips,
            experts=grouping.experts,
            interleave_strips=interleave // LANES or strips,
        )
        module = "integer_matmul" if quantized else "float_matmul"
        if x == self._multiplied:
            self._overlap_last_call()
        self._add(native(f"{module}:matmul", format.constants), args, grain=1, units=strips)
        self._quantized, self._multiplied = quantized, x

    def _quantize(self, x: Activations, format: IntegerFormat) -> abi.QuantizeArgs:
        """Quantises `x`. Consecutive matmuls of one input share that."""
        shape = (x.grouping.max_rows, x.width // BLOCK, abi.QUANTIZED_BYTES)
        out = pointer(self._workspace.array("quantized", shape, np.uint8))
        bits = 0 if format.has_minimum else format.bits
        args = abi.QuantizeArgs(x.rows, x.at, out, x.width, bits, format.zero, format.scales)
        if args != self._quantized:
            self._add_elementwise(native("rowwise:quantize_blocks"), args, x.width)
        return args

    def _gated_matmul(
        self,
        op: ops.GatedMatmul | ops.ExpertGatedMatmul,
        x: Activations,
        out: Activations,
        interleave: int = 0,
    ) -> None:
        gates = self._workspace.temporary("gates", out.width, out.grouping)
        self._matmul(x, op.gate, gates, interleave)
        self._matmul(x, op.up, out, interleave)
        kernel = native("rowwise:gate", int(op.activation == "gelu_tanh"))
        args = abi.GateArgs(out.rows, gates.at, out.at, out.width)
        self._add_elementwise(kernel, args, out.width)

    def _route(self, op: ops.Route) -> None:
        scores, ids, weights = map(self._workspace.buffer, (op.scores, op.ids, op.weights))
        choice = op.experts, op.active, op.renormalize
        outputs = ids.at, weights.at, ids.width
        args = abi.RouteArgs(scores.rows, scores.at, scores.width, *choice, *outputs)
        self._add(native("experts:route"), args)
        self._sorted = None

    def _sort(self, experts: ops.Experts) -> Slots:
        """Sorts the rows by expert, once for all the expert matmuls after a Route."""
        workspace, ids = self._workspace, self._workspace.buffer(experts.ids)
        max_slots = ids.grouping.max_rows * experts.active
        counts = self._inputs.routed[experts.ids.rows]
        slots, sources = map(pointer, workspace.array("slots", (2, max_slots), np.int64))
        shape = experts.count, len(abi.Group._fields)
        groups = pointer(workspace.array("groups", shape, np.int64))
        grouping = Grouping(
            pointer(counts[0:]), max_slots, pointer(counts[1:]), groups, experts.count
        )
        args = abi.SortArgs(
            rows=ids.rows,
            ids=ids.at,
            ids_width=ids.width,
            experts=experts.count,
            active=experts.active,
            first_held=experts.held.start,
            last_held=experts.held.stop,
            slots=slots,
            sources=sources,
            slot_count=grouping.rows,
            groups=grouping.groups,
            group_count=grouping.group_count,
        )
        if experts != self._sorted:
            self._add(native("experts:sort_by_expert"), args, ALL_ROWS)
            self._sorted = experts
        return Slots(slots, sources, grouping)

    def _expert_gated_matmul(self, op: ops.ExpertGatedMatmul, x: Activations) -> None:
        _, sources, grouping = self._sort(op.experts)
        routed = self._workspace.temporary("routed", x.width, grouping)
        args = abi.CopyArgs(routed.rows, x.at, x.width, sources, routed.at, x.width, x.width)
        self._add_elementwise(native("rowwise:copy"), args, x.width)
        inner = self._workspace.buffer(op.out)._replace(grouping=grouping)
        self._gated_matmul(op, routed, inner, op.interleave)

    def _expert_matmul(self, op: ops.ExpertMatmul, out: Activations) -> None:
        workspace, (slots, _, grouping) = self._workspace, self._sort(op.experts)
        results = workspace.temporary("routed", out.width, grouping)
        self._matmul(workspace.buffer(op.x)._replace(grouping=grouping), op.weight, results)
        weights = workspace.buffer(op.weights).at, op.weights.width, op.experts.active
        args = abi.WeightedSumArgs(out.rows, results.at, slots, *weights, out.at, out.width)
        self._add_elementwise(native("experts:weighted_sum"), args, out.width)

    def _sum_squares(self, op: ops.SumSquares) -> None:
        memory, first = self._workspace.memory, op.runs.start * op.width
        x = pointer(memory(op.x)[:, first:]), op.x.width, op.width, len(op.runs)
        out = pointer(memory(op.out)[:, op.first_column :]), op.out.width
        rows = self._workspace.buffer(op.x).rows
        self._add(native("rowwise:sum_squares"), abi.SumSquaresArgs(rows, *x, *out))

    def _sharded_norm(self, op: ops.ShardedNorm, x: Activations) -> None:
        args = abi.NormArgs(
            rows=x.rows,
            x=x.at,
            width=x.width,
            weight=self._workspace.vector(op.weight, x.width),
            squares=pointer(self._workspace.memory(op.squares)[:, op.columns.start :]),
            squares_width=op.squares.width,
            columns=len(op.columns),
            size=op.size,
            epsilon=op.epsilon,
            gain=1.0,
            out=x.at,
        )
        self._add_elementwise(native("rowwise:norm"), args, x.width)

    def _rope_store(self, op: ops.RopeStore, queries: Activations) -> None:
        workspace, width = self._workspace, op.cache.head_width
        query_bias, key_bias, value_bias = op.biases or (None, None, None)
        norm, inputs = op.head_norm, self._inputs
        if 2 * len(op.rope.frequencies) != width:
            raise ValueError("a rope does not fit its heads")
        args = abi.RopeStoreArgs(
            rows=queries.rows,
            slots=pointer(inputs.slots[op.cache.group]),
            rotations=pointer(inputs.rotations[:, inputs.rope_starts[op.rope] :]),
            rotations_width=inputs.rotations.shape[1],
            queries=queries.at,
            keys=workspace.buffer(op.keys).at,
            values=workspace.buffer(op.values).at,
            cache=workspace.cache(op.cache),
            exponents=workspace.exponents(op.cache),
            cache_pages=workspace.capacity.pages[op.cache.group],
            query_heads=queries.width // width,
            cache_heads=op.cache.heads,
            head_width=width,
            has_biases=op.biases is not None,
            query_bias=workspace.vector(query_bias, op.queries.width),
            key_bias=workspace.vector(key_bias, op.keys.width),
            value_bias=workspace.vector(value_bias, op.values.width),
            norm_size=norm.size if norm else 0,
            query_norm=workspace.vector(norm.queries if norm else None, width),
            key_norm=workspace.vector(norm.keys if norm else None, width),
            epsilon=norm.epsilon if norm else 0,
        )
        self._add(native("rope:rope_store", _cache_dtype(op.cache)), args, 1, op.cache.heads)

    def _attend(self, op: ops.Attend) -> None:
        workspace, inputs, width = self._workspace, self._inputs, op.cache.head_width
        heads = op.queries.width // width
        shape = inputs.max_parts, abi.MAX_SPLIT_ROWS, heads, abi.SOFTMAX_FLOATS + width
        args = abi.AttendArgs(
            span_count=pointer(inputs.span_count),
            spans=pointer(inputs.spans[op.cache.group]),
            positions=pointer(inputs.positions),
            parts=pointer(workspace.array("parts", shape, np.float32)),
            queries=workspace.buffer(op.queries).at,
            cache=workspace.cache(op.cache),
            exponents=workspace.exponents(op.cache),
            cache_pages=workspace.capacity.pages[op.cache.group],
            out=workspace.buffer(op.out).at,
            query_heads=heads,
            head_width=width,
            group=op.group,
            head_offset=op.head_offset,
            scale=op.scale,
            window=op.cache.window or 1 << 30,
        )
        self._add(native("attention:attend", _cache_dtype(op.cache)), args, 1, op.cache.heads)
        join_args = args._replace(span_count=pointer(inputs.split_rows))
        self._add(native("attention:join_parts"), join_args, 1, _row_tasks(op.queries.width))
        if abi.TASK_COLUMNS % width == 0:  # it has all of an elementwise call's tasks, or none
            self._elementwise = workspace.buffer(op.out).rows, op.queries.width
        needed = abi.attend_scratch_bytes(op.group, op.cache.head_width)
        self.scratch_bytes = max(self.scratch_bytes, needed)

    def _sigmoid_gate(self, op: ops.SigmoidGate, x: Activations, gate: Activations) -> None:
        args = abi.SigmoidGateArgs(x.rows, x.at, x.width, gate.at, gate.width, op.is_per_row)
        self._add_elementwise(native("rowwise:sigmoid_gate"), args, x.width)

    def _gated_norm(self, op: ops.GatedNorm, x: Activations) -> None:
        norm = self._workspace.vector(op.weight, op.head_width), op.head_width, op.size, op.epsilon
        args = abi.GatedNormArgs(x.rows, x.at, self._workspace.buffer(op.gate).at, x.width, *norm)
        self._add_elementwise(native("rowwise:gated_norm"), args, x.width, op.head_width)

    def _decay(self, op: ops.Decay, x: Activations) -> None:
        bias, rate = (self._workspace.vector(name, x.width) for name in (op.bias, op.rate))
        args = abi.DecayArgs(x.rows, x.at, x.width, bias, rate)
        self._add_in_place(op.x, native("rowwise:decay"), args)

    def _causal_conv(self, op: ops.CausalConv) -> None:
        workspace, state = self._workspace, op.state
        x, weight = workspace.buffer(op.x).at, workspace.vector(op.weight, op.x.width * op.taps)
        args = abi.ConvArgs(*workspace.scan(state), x, weight, op.head_width, op.taps)
        self._add_in_place(op.x, native("causal_conv:causal_conv"), args, 1, state.heads)
        window_rows = op.taps + MAX_DRAFT + workspace.capacity.rows
        self.scratch_bytes = max(self.scratch_bytes, 4 * window_rows * op.head_width)

    def _delta_rule(self, op: ops.DeltaRule) -> None:
        workspace, state, is_by_channel = self._workspace, op.state, op.decays_per_channel
        args = abi.DeltaRuleArgs(
            *workspace.scan(state),
            draft_floats=state.draft_floats,
            queries=workspace.buffer(op.queries).at,
            keys=workspace.buffer(op.keys).at,
            keys_width=op.keys.width,
            values=workspace.buffer(op.values).at,
            decay=pointer(workspace.memory(op.decay)[:, 0 if is_by_channel else op.first_gate :]),
            decay_width=op.decay.width,
            decay_channels=op.key_width if is_by_channel else 1,
            beta=pointer(workspace.memory(op.beta)[:, op.first_gate :]),
            beta_width=op.beta.width,
            key_width=op.key_width,
            value_width=op.value_width,
            group=op.group,
            head_offset=op.head_offset,
            scale=op.scale,
            out=workspace.buffer(op.out).at,
        )
        self._add(native("delta_rule:delta_rule"), args, 1, state.heads)
        needed = 4 * (state.floats + 4 * op.key_width + op.value_width)
        self.scratch_bytes = max(self.scratch_bytes, needed)


def _row_tasks(width: int) -> int:
    return -(-width // abi.TASK_COLUMNS)


def _cache_dtype(cache: ops.Cache) -> int:
    return INT8 if cache.is_quantized else F16


def _supers(matrix: Matrix) -> tuple[Any, int, int]:
    """Returns the super-scales' address, and their strides between strips and along one."""
    if matrix.supers is None:
        return 0, 0, 0
    return pointer(matrix.supers), matrix.supers.strides[0], matrix.supers.strides[1]
