"""Turning ops into kernel launches."""

from typing import Any, NamedTuple

import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import MAX_TOP_K
from spmd.kernels.communicator import Channel
from spmd.kernels.formats import BLOCK, LANES, IntegerFormat
from spmd.kernels.opencl.commands import Commands, Count, Grid
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.inputs import Inputs
from spmd.kernels.opencl.shapes import ATTENTION_PARTS, FEW_ROWS, Shapes
from spmd.kernels.opencl.weights import DENSE, Layout, format_constants
from spmd.kernels.opencl.workspace import Workspace
from spmd.kernels.runtime.abi import pointer
from spmd.kernels.runtime.calls import transfer_calls

TEAM = 8  # see attention.cl
GATINGS = {"silu": 1, "gelu_tanh": 2}  # see `emit` in matmul.cl
GELU = {"GELU_LINEAR": f"{ops.GELU_LINEAR}f", "GELU_CUBIC": f"{ops.GELU_CUBIC}f"}
MAX_PICKED = 2 * MAX_TOP_K - 1


class Slots(NamedTuple):
    """What `sort_by_expert` in experts.cl leaves for the kernels after it."""

    chosen: cl.Buffer
    order: cl.Buffer
    bundles: cl.Buffer


class Lowering:
    def __init__(
        self,
        device: Device,
        shapes: Shapes,
        workspace: Workspace,
        inputs: Inputs,
        commands: Commands,
        channel: Channel | None,
    ) -> None:
        self._device, self._shapes, self._workspace = device, shapes, workspace
        self._inputs, self._commands, self._channel = inputs, commands, channel
        self._step, self._held = inputs.buffer, workspace.buffer
        self._fresh: ops.Buffer | None = None  # the buffer whose rounding is up to date
        self._sorted: ops.Experts | None = None  # whose slots are up to date

    def lower(self, op: ops.Op) -> None:
        self._op, held = op, self._held
        if not isinstance(op, ops.Matmul | ops.GatedMatmul | ops.Route | ops.ExpertGatedMatmul):
            self._fresh = None
        match op:
            case ops.Embed():
                self._embed(op)
            case ops.Clear():
                self._by_vectors("rowwise clear", op.out)
            case ops.Add():
                self._by_vectors("rowwise add", op.out, held(op.branch), float(op.branch_scale))
            case ops.Copy():
                if op.first_column + op.out.width > op.x.width:
                    raise ValueError("a copy reaches past its source")
                source = held(op.x), op.x.width // LANES, op.first_column // LANES
                keeps_outputs = op.x.rows is not op.out.rows
                self._by_vectors("rowwise copy", op.out, self._step, keeps_outputs, *source)
            case ops.AddNorm():
                self._add_norm(op)
            case ops.Matmul():
                self._matmul(op.x, op.weight, op.out)
            case ops.GatedMatmul():
                self._gated_matmul(op)
            case ops.SumSquares():
                self._sum_squares(op)
            case ops.ShardedNorm():
                self._sharded_norm(op)
            case ops.Route():
                self._route(op)
            case ops.ExpertGatedMatmul():
                self._expert_gated_matmul(op)
            case ops.ExpertMatmul():
                self._expert_matmul(op)
            case ops.RopeStore():
                self._rope_store(op)
            case ops.Attend():
                self._attend(op)
            case _:
                self._transfer(op)

    def run_filtered(self, logits: ops.Buffer, picked: cl.Buffer) -> None:
        args = self._step, self._held(logits), logits.width, picked
        sizes = {"BINS": 2 * MAX_TOP_K, "MAX_PICKED": MAX_PICKED}
        self._launch("sieve sieve", self._inputs.sifted, self._groups(1), *args, **sizes)

    def _rows(self, buffer: ops.Buffer) -> Count:
        return self._inputs.counts[buffer.rows :]

    def _items(self, across: int, times: int = 1) -> Grid:
        return Grid(across, (self._shapes.group, 1), times=times)

    def _groups(self, across: int) -> Grid:
        return Grid(across, (self._shapes.group, 1), is_grouped=True)

    def _launch(self, path: str, rows: Count, grid: Grid, *args: Any, **constants: object) -> None:
        """`path` is the files of a program, and then the kernel's name."""
        files, _, name = path.rpartition(" ")
        constants["DOT"] = f"DOT_{self._shapes.dot.upper()}"
        if grid.across:
            kernel = self._device.kernel(files, name, constants)
            self._commands.launch(self._op, kernel, rows, grid, args)

    def _by_vectors(self, path: str, out: ops.Buffer, *args: Any) -> None:
        vectors = out.width // LANES
        self._launch(path, self._rows(out), self._items(vectors), *args, self._held(out), vectors)

    def _transfer(self, op: ops.Collective) -> None:
        assert self._channel, "a program with collectives needs a link"
        commands, rows, staging = self._commands, self._rows(op.x), self._workspace.staging
        if not isinstance(op, ops.Receive):
            commands.copy(op, "Read", self._held(op.x), staging(op.x), rows, op.x.row_bytes)
            commands.wait(op, rows)
        commands.calls += transfer_calls(op, pointer(rows), self._channel, staging)
        if not isinstance(op, ops.Send):
            out = op.out if isinstance(op, ops.AllGather) else op.x
            commands.copy(op, "Write", self._held(out), staging(out), rows, out.row_bytes)

    def _embed(self, op: ops.Embed) -> None:
        table = self._workspace.matrix(op.table, op.out.width)
        grid, constants = self._items(op.out.width // BLOCK), format_constants(table.format)
        for piece in table.pieces:
            args = *piece, op.first_token, table.rows, float(op.scale), self._held(op.out)
            rows = self._rows(op.out)
            self._launch("tiles embed embed", rows, grid, self._step, *args, LANES=1, **constants)

    def _rounding_of(self, x: ops.Buffer) -> cl.Buffer:
        """The caller must fill it."""
        self._fresh, size = x, 16 + BLOCK * (4 if self._shapes.dot == "float" else 1)
        return self._workspace.scratch("rounded", x.rows, x.slots * x.width // BLOCK * size)

    def _round(self, x: ops.Buffer) -> cl.Buffer:
        is_stale, rounded, blocks = self._fresh != x, self._rounding_of(x), x.width // BLOCK
        if is_stale:
            grid, args = self._items(blocks, x.slots), (self._held(x), rounded, blocks)
            self._launch("rowwise round_blocks", self._rows(x), grid, *args)
        return rounded

    def _add_norm(self, op: ops.AddNorm) -> None:
        held, blocks = self._held, op.out.width // BLOCK
        add = held(op.residual), op.branch and held(op.branch), float(op.branch_scale)
        norm = self._workspace.vector(op.weight, op.out.width), float(op.epsilon), float(op.gain)
        out = held(op.out), self._rounding_of(op.out), blocks, cl.LocalMemory(4 * blocks)
        self._launch("rowwise add_norm", self._rows(op.out), self._groups(1), *add, *norm, *out)

    def _matmul(
        self,
        x: ops.Buffer,
        weight: str,
        out: ops.Buffer,
        layout: Layout | None = None,
        gating: int = 0,
    ) -> None:
        """With a layout, it is of the experts that were sorted last."""
        shapes, strips = self._shapes, out.width // LANES
        matrix = self._workspace.matrix(weight, x.width, out.width, layout or DENSE)
        source = self._round(x) if isinstance(matrix.format, IntegerFormat) else self._held(x)
        *_, order, bundles = self._slots if layout else (None, None)
        routed = self._step, int(x.rows), bundles, order, out.slots // x.slots, source
        for is_few in (True, False):
            lanes = shapes.few_lanes if is_few else shapes.many_lanes
            size, grid = self._bundling(is_few, out.slots, len(layout.held) if layout else 1)
            grid = grid._replace(across=strips if is_few else out.width // lanes)
            constants = {"IS_FEW": int(is_few), "LANES": lanes, "ROWS": size} | GELU
            path = f"tiles products matmul {'few' if is_few else 'many'}_rows"
            for piece in matrix.pieces:
                args = *routed, *piece, strips, gating, self._held(out)
                options = constants | format_constants(matrix.format)
                self._launch(path, self._rows(x), grid, *args, **options)

    def _bundling(self, is_few: bool, slots: int, experts: int) -> tuple[int, Grid]:
        """The rows of a bundle, and a grid with as many down as there can be bundles."""
        shapes = self._shapes
        if is_few:
            grid = Grid(1, (shapes.few_group, 1), is_grouped=True, most=shapes.few_limit)
        else:
            grid = Grid(1, shapes.many_group, least=shapes.few_limit + 1)
        size = FEW_ROWS if is_few else shapes.many_rows
        if is_few and experts > 1:
            return size, grid._replace(times=slots)
        return size, grid._replace(times=slots, plus=experts * (size - 1), per=size)

    def _route(self, op: ops.Route) -> None:
        scores = self._held(op.scores), op.scores.width, op.experts, op.active, op.renormalise
        outputs = self._held(op.ids), self._held(op.weights), op.ids.width
        self._launch("experts route", self._rows(op.scores), self._items(1), *scores, *outputs)
        self._sorted = None

    def _sort(self, experts: ops.Experts) -> None:
        """The expert matmuls after one Route share their sorting."""
        if experts == self._sorted:
            return
        ids, held, active, self._sorted = experts.ids, experts.held, experts.active, experts
        sizes = zip(Slots._fields, (4, 4, 32), strict=True)
        self._slots = Slots(*(self._workspace.scratch(n, ids.rows, k * active) for n, k in sizes))
        given = self._step, int(ids.rows), self._held(ids), ids.width, active, held.start, len(held)
        for is_few in (True, False):
            size, bundles = self._bundling(is_few, active, len(held))
            grid = self._groups(1)._replace(times=0, plus=1, least=bundles.least, most=bundles.most)
            args = *given, size, *self._slots, cl.LocalMemory(4 * len(held))
            self._launch("experts sort_by_expert", self._rows(ids), grid, *args)

    def _gated_matmul(
        self, op: ops.GatedMatmul | ops.ExpertGatedMatmul, layout: Layout | None = None
    ) -> None:
        self._matmul(op.x, op.gate, op.out, layout)
        self._matmul(op.x, op.up, op.out, layout, GATINGS[op.activation])

    def _expert_gated_matmul(self, op: ops.ExpertGatedMatmul) -> None:
        if op.experts.held:
            self._sort(op.experts)
            self._gated_matmul(op, Layout(op.experts.count, op.experts.held, op.interleave))

    def _expert_matmul(self, op: ops.ExpertMatmul) -> None:
        held, active = op.experts.held, op.experts.active
        if not held:
            self._by_vectors("rowwise clear", op.out)
            return
        self._sort(op.experts)
        results = ops.Buffer("results", op.out.width, op.out.rows, active)
        self._matmul(op.x, op.weight, results, Layout(op.experts.count, held))
        weights = self._held(op.weights), op.weights.width
        args = self._held(results), self._slots.chosen, *weights, active, held.start, len(held)
        self._by_vectors("experts weighted_sum", op.out, *args)

    def _sum_squares(self, op: ops.SumSquares) -> None:
        runs = op.runs.start, len(op.runs), op.width // LANES
        out = self._held(op.out), op.out.width, op.first_column
        args = self._held(op.x), op.x.width // LANES, *runs, *out
        self._launch("rowwise sum_squares", self._rows(op.x), self._items(len(op.runs)), *args)

    def _sharded_norm(self, op: ops.ShardedNorm) -> None:
        squares = self._held(op.squares), op.squares.width, op.columns.start, len(op.columns)
        args = self._workspace.vector(op.weight, op.x.width), *squares, op.size, float(op.epsilon)
        self._by_vectors("rowwise sharded_norm", op.x, *args)

    def _rope_store(self, op: ops.RopeStore) -> None:
        vector, width, norm = self._workspace.vector, op.cache.head_width, op.head_norm
        buffers = op.queries, op.keys, op.values
        biases = map(vector, op.biases or [None] * 3, (each.width for each in buffers))
        norms = vector(norm and norm.queries, width), vector(norm and norm.keys, width)
        sizes = (norm.size, float(norm.epsilon)) if norm else (0, 0.0)
        args = *map(self._held, buffers), *biases, *norms, *sizes
        for piece in self._workspace.cache(op.cache):
            queries = 0 if piece.first_head else op.queries.width // width
            grid, heads = self._items(piece.heads + queries), (op.cache.heads, queries)
            rows = self._rows(op.queries)
            own = self._step, *piece, *heads, self._inputs.rope_starts[op.rope], *args
            self._launch("attention rope_store", rows, grid, *own, **_cache_constants(op.cache))

    def _attend(self, op: ops.Attend) -> None:
        heads, window = op.queries.width // op.cache.head_width, op.cache.window or 1 << 30
        rows, scratch = self._rows(op.queries), self._workspace.scratch
        mixed = scratch("parts of attention", op.out.rows, ATTENTION_PARTS * op.out.row_bytes)
        softmaxes = scratch("softmaxes", op.out.rows, ATTENTION_PARTS * heads * 8)
        queries = self._held(op.queries), heads, op.group, op.head_offset, float(op.scale), window
        for piece in self._workspace.cache(op.cache):
            grid = self._groups(ATTENTION_PARTS * piece.heads * -(-op.group // TEAM))
            args = self._step, *piece, *queries, mixed, softmaxes
            self._launch("attention attend", rows, grid, *args, **_cache_constants(op.cache))
        parts = mixed, softmaxes, heads, op.cache.head_width, window
        grid, out = self._items(op.out.width // BLOCK), self._held(op.out)
        rounded = self._rounding_of(op.out)
        joined = self._step, *parts, out, rounded
        self._launch("attention join_parts", rows, grid, *joined, **_cache_constants(op.cache))


def _cache_constants(cache: ops.Cache) -> dict[str, int]:
    return {"PARTS": ATTENTION_PARTS, "TEAM": TEAM, "IS_QUANTISED": int(cache.is_quantised)}
