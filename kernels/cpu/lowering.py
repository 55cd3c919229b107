"""Turning ops into kernel calls."""

from typing import Any, NamedTuple

import numpy as np

from spmd.kernels import ops
from spmd.kernels.communicator import Channel
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.workspace import Activations, Grouping, Workspace
from spmd.kernels.formats import BLOCK, LANES, IntegerFormat, Matrix, WeightFormat
from spmd.kernels.runtime.abi import FloatPtr, Kernel, LongPtr, pointer, record
from spmd.kernels.runtime.calls import ALL_ROWS, Planned, transfer_calls


class Routing(NamedTuple):
    """A mixture works on slots: a row's copy for each of its experts, sorted by expert."""

    slots: LongPtr
    sources: LongPtr
    shares: FloatPtr
    grouping: Grouping


def native(function: str, *constants: Any) -> Kernel:
    return Kernel(f"spmd.kernels.cpu.native.{function}", constants)


def tile_code(format: WeightFormat) -> abi.TileCode:
    if isinstance(format, IntegerFormat):
        options = int(format.has_minimum), int(format.has_supers), format.scales
        return abi.TileCode(format.tile_bytes, 0, format.bits, *options)
    kinds = {"f16": abi.F16, "bf16": abi.BF16, "f32": abi.SINGLE}
    return abi.TileCode(format.tile_bytes, kinds[format.name], 0, 0, 0, 1)


class Lowering:
    def __init__(self, program: ops.Program, workspace: Workspace, channel: Channel | None) -> None:
        self.calls: list[Planned] = []
        self.scratch_bytes = abi.MIN_SCRATCH_BYTES
        self._workspace, self._inputs, self._channel = workspace, workspace.inputs, channel
        self._rounded: abi.RoundArgs | None = None  # as long as only its matmuls have followed it
        for self._op in program.ops:
            self._lower(self._op)

    def _add(self, kernel: Kernel, args: Any, grain: int = abi.ROW_GRAIN, units: int = 1) -> None:
        """Every argument record starts with the count that its tasks are cut from."""
        self.calls.append(Planned(self._op, kernel, record(args), args[0], grain, units))
        self._rounded = None

    def _lower(self, op: ops.Op) -> None:
        held = self._workspace.buffer
        match op:
            case ops.Embed():
                self._embed(op, held(op.out))
            case ops.Clear():
                out = held(op.out)
                self._add(native("rowwise:clear"), abi.ClearArgs(out.rows, out.at, out.width))
            case ops.Add():
                out = held(op.out)
                args = abi.AddArgs(out.rows, held(op.branch).at, op.branch_scale, out.at, out.width)
                self._add(native("rowwise:add"), args)
            case ops.AddNorm():
                self._add_norm(op, held(op.out))
            case ops.Matmul():
                self._matmul(held(op.x), op.weight, held(op.out))
            case ops.GatedMatmul():
                self._gated_matmul(held(op.x), op.gate, op.up, held(op.out))
            case ops.Dispatch():
                self._dispatch(op, held(op.x))
            case ops.Combine():
                self._combine(op, held(op.out))
            case ops.RopeStore():
                self._rope_store(op, held(op.queries))
            case ops.Attend():
                self._attend(op)
            case ops.Copy():
                same_rows = op.x.rows is op.out.rows
                sources = self._inputs.every_row if same_rows else self._inputs.output_rows
                self._copy(held(op.x), pointer(sources), held(op.out), op.first_column)
            case _:
                self._transfer(op, held(op.x).rows)

    def _transfer(self, op: ops.Collective, rows: LongPtr) -> None:
        assert self._channel, "a program with collectives needs a link"
        self.calls += transfer_calls(op, rows, self._channel, self._workspace.memory)
        self._rounded = None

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
        self._add(native("rowwise:embed", tile_code(table.format)), args)

    def _add_norm(self, op: ops.AddNorm, out: Activations) -> None:
        args = abi.AddNormArgs(
            rows=out.rows,
            residual=self._workspace.buffer(op.residual).at,
            branch=self._workspace.buffer(op.branch or op.residual).at,
            branch_scale=op.branch_scale if op.branch else 0,
            weight=self._workspace.vector(op.weight, out.width),
            epsilon=op.epsilon,
            gain=op.gain,
            out=out.at,
            width=out.width,
        )
        self._add(native("rowwise:add_norm"), args)

    def _copy(self, x: Activations, sources: LongPtr, out: Activations, first: int = 0) -> None:
        if first + out.width > x.width:
            raise ValueError("a copy reaches past its source")
        args = abi.CopyArgs(out.rows, x.at, x.width, sources, first, out.at, out.width)
        self._add(native("rowwise:copy"), args)

    def _matmul(self, x: Activations, weight: str, out: Activations, turn: int = 0) -> None:
        grouping, strips = x.grouping, out.width // LANES
        matrix = self._workspace.matrix(weight, x.width, out.width * grouping.experts)
        rounded = (
            self._round(x, matrix.format) if isinstance(matrix.format, IntegerFormat) else None
        )
        source: Any = rounded.out if rounded else x.at
        args = abi.MatmulArgs(
            grouping.group_count,
            grouping.groups,
            source,
            out.at,
            pointer(matrix.data),
            *_supers(matrix),
            skew=matrix.skew,
            panels=len(matrix.data),
            panel_step=matrix.data.strides[0],
            run_tiles=matrix.panel_width // BLOCK,
            strips=strips,
            experts=grouping.experts,
            turn_strips=turn // LANES or strips,
        )
        module = "integer_matmul" if rounded else "float_matmul"
        self._add(native(f"{module}:matmul", tile_code(matrix.format)), args, grain=1, units=strips)
        self._rounded = rounded

    def _round(self, x: Activations, format: IntegerFormat) -> abi.RoundArgs:
        """Matmuls that follow each other on one input share its rounding, and need no barrier."""
        shape = (x.grouping.max_rows, x.width // BLOCK, abi.ROUNDED_BYTES)
        out = pointer(self._workspace.array("rounded", shape, np.uint8))
        bits = 0 if format.has_minimum else format.bits
        args = abi.RoundArgs(x.rows, x.at, out, x.width, bits, format.scales)
        if args == self._rounded:
            self.calls[-1] = self.calls[-1]._replace(overlaps=True)
        else:
            self._add(native("rowwise:round_blocks"), args)
        return args

    def _gated_matmul(
        self, x: Activations, gate: str, up: str, out: Activations, turn: int = 0
    ) -> None:
        gates = self._workspace.temporary("gates", out.width, out.grouping)
        self._matmul(x, gate, gates, turn)
        self._matmul(x, up, out, turn)
        self._add(native("rowwise:gate"), abi.GateArgs(out.rows, gates.at, out.at, out.width))

    def _routing(self, op: ops.Dispatch | ops.Combine) -> Routing:
        workspace, count = self._workspace, op.experts.count
        most = self._workspace.buffer(op.x).grouping.max_rows * op.experts.active
        counts = self._inputs.routed[op.x.rows]
        slots, sources = map(pointer, workspace.array("slots", (2, most), np.int64))
        shares = pointer(workspace.array("shares", (most,), np.float32))
        groups = pointer(workspace.array("groups", (count, len(abi.Group._fields)), np.int64))
        grouping = Grouping(pointer(counts[0:]), most, pointer(counts[1:]), groups, count)
        return Routing(slots, sources, shares, grouping)

    def _dispatch(self, op: ops.Dispatch, x: Activations) -> None:
        workspace, routing = self._workspace, self._routing(op)
        route = abi.RouteArgs(
            rows=x.rows,
            scores=workspace.buffer(op.scores).at,
            width=op.scores.width,
            experts=op.experts.count,
            active=op.experts.active,
            renormalise=op.experts.renormalise,
            first_held=op.experts.held.start,
            last_held=op.experts.held.stop,
            slots=routing.slots,
            shares=routing.shares,
            sources=routing.sources,
            slot_count=routing.grouping.rows,
            groups=routing.grouping.groups,
            group_count=routing.grouping.group_count,
        )
        self._add(native("experts:route"), route, ALL_ROWS)
        if op.out.width:
            routed = workspace.temporary("routed", x.width, routing.grouping)
            inner = workspace.buffer(op.out)._replace(grouping=routing.grouping)
            self._copy(x, routing.sources, routed)
            self._gated_matmul(routed, op.gate, op.up, inner, op.turn)

    def _combine(self, op: ops.Combine, out: Activations) -> None:
        slots, _, shares, grouping = self._routing(op)
        inner = self._workspace.buffer(op.x)._replace(grouping=grouping)
        results = self._workspace.temporary("routed", out.width, grouping)
        self._matmul(inner, op.down, results)
        args = abi.CombineArgs(
            out.rows, results.at, slots, shares, op.experts.active, out.at, out.width
        )
        self._add(native("experts:combine"), args)

    def _rope_store(self, op: ops.RopeStore, queries: Activations) -> None:
        workspace, width = self._workspace, op.cache.head_width
        query_bias, key_bias, value_bias = op.biases or (None, None, None)
        norm = op.head_norm
        args = abi.RopeStoreArgs(
            rows=queries.rows,
            slots=pointer(self._inputs.slots),
            turns=pointer(self._inputs.turns),
            queries=queries.at,
            keys=workspace.buffer(op.keys).at,
            values=workspace.buffer(op.values).at,
            cache=workspace.cache(op.cache),
            exponents=workspace.exponents(op.cache),
            cache_pages=workspace.capacity.pages,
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
        self._add(native("rope:rope_store", _cache_kind(op.cache)), args)

    def _attend(self, op: ops.Attend) -> None:
        workspace, inputs, width = self._workspace, self._inputs, op.cache.head_width
        heads = op.queries.width // width
        shape = inputs.max_parts, abi.MAX_SPLIT_ROWS, heads, abi.SOFTMAX_FLOATS + width
        args = abi.AttendArgs(
            span_count=pointer(inputs.span_count),
            spans=pointer(inputs.spans),
            positions=pointer(inputs.positions),
            parts=pointer(workspace.array("parts", shape, np.float32)),
            queries=workspace.buffer(op.queries).at,
            cache=workspace.cache(op.cache),
            exponents=workspace.exponents(op.cache),
            cache_pages=workspace.capacity.pages,
            out=workspace.buffer(op.out).at,
            query_heads=heads,
            head_width=width,
            group=op.group,
            skew=op.skew,
            scale=op.scale,
            window=op.window or 1 << 30,
        )
        self._add(native("attention:attend", _cache_kind(op.cache)), args, 1, op.cache.heads)
        self._add(
            native("attention:join_parts"), args._replace(span_count=pointer(inputs.split_rows)), 1
        )
        needed = abi.attend_scratch_bytes(op.group, op.cache.head_width)
        self.scratch_bytes = max(self.scratch_bytes, needed)


def _cache_kind(cache: ops.Cache) -> int:
    return abi.BYTE if cache.is_quantised else abi.F16


def _supers(matrix: Matrix) -> tuple[Any, int, int]:
    """Their address, and the bytes from one strip's to the next and one column's to the next."""
    if matrix.supers is None:
        return 0, 0, 0
    return pointer(matrix.supers), matrix.supers.strides[0], matrix.supers.strides[1]
