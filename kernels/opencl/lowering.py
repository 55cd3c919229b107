"""Lowers ops to launches of the OpenCL kernels."""

from typing import Any, NamedTuple

import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT, MAX_TOP_K
from spmd.kernels.calls import transfer_calls
from spmd.kernels.communicator import Channel
from spmd.kernels.formats import BLOCK, LANES, IntegerFormat
from spmd.kernels.opencl.commands import Commands, Count, Grid
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.inputs import Inputs
from spmd.kernels.opencl.shapes import ATTENTION_PARTS, GEMV_ROWS, KEY_PARTS, Shapes
from spmd.kernels.opencl.weights import DENSE, ExpertLayout, format_constants
from spmd.kernels.opencl.workspace import Workspace
from spmd.kernels.runtime.abi import pointer
from spmd.kernels.step_rows import NO_SLOT

MAX_HEADS = 8  # the query heads that one work-group of `attend` in attention.cl takes
GATINGS = {"silu": 1, "gelu_tanh": 2}  # see `emit` in matmul.cl
GELU = {"GELU_LINEAR": f"{ops.GELU_LINEAR}f", "GELU_CUBIC": f"{ops.GELU_CUBIC}f"}
STATE_CONSTANTS = {"MAX_DRAFT": MAX_DRAFT, "NO_SLOT": NO_SLOT}
MAX_CANDIDATES = 2 * MAX_TOP_K - 1


class Slots(NamedTuple):
    """What `sort_by_expert` in experts.cl leaves for the kernels after it."""

    chosen: cl.Buffer
    order: cl.Buffer
    row_groups: cl.Buffer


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
        self._step, self._buffer = inputs.buffer, workspace.buffer
        self._quantized: ops.Buffer | None = None  # the buffer whose quantised copy is up to date
        self._sorted: ops.Experts | None = None  # whose slots are up to date

    def lower(self, op: ops.Op) -> None:
        self._op, held = op, self._buffer
        if not isinstance(op, ops.Matmul | ops.GatedMatmul | ops.Route | ops.ExpertGatedMatmul):
            self._quantized = None
        match op:
            case ops.Embed():
                self._embed(op)
            case ops.Clear():
                self._by_vectors("rowwise clear", op.out)
            case ops.Add():
                self._by_vectors("rowwise add", op.out, held(op.branch), float(op.branch_scale))
            case ops.Copy():
                columns = op.x.width, op.first_column, op.first_out_column, op.columns
                source = held(op.x), *(each // LANES for each in columns)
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
            case ops.SigmoidGate():
                gate = held(op.gate), op.gate.width // LANES, op.is_per_row
                self._by_vectors("rowwise sigmoid_gate", op.x, *gate)
            case ops.GatedNorm():
                self._gated_norm(op)
            case ops.CausalConv():
                self._causal_conv(op)
            case ops.Decay():
                vectors = (self._workspace.vector(name, op.x.width) for name in (op.bias, op.rate))
                self._by_vectors("rowwise decay", op.x, *vectors, ops.MIN_DECAY)
            case ops.DeltaRule():
                self._delta_rule(op)
            case _:
                self._transfer(op)

    def top_k_filter(self, logits: ops.Buffer, candidates: cl.Buffer) -> None:
        args = self._step, self._buffer(logits), logits.width, candidates
        sizes = {"BINS": 2 * MAX_TOP_K, "MAX_CANDIDATES": MAX_CANDIDATES}
        self._launch("top_k top_k_filter", self._inputs.filtered, self._groups(1), *args, **sizes)

    def _rows(self, buffer: ops.Buffer) -> Count:
        return self._inputs.counts[buffer.rows :]

    def _items(self, size_x: int, times: int = 1) -> Grid:
        return Grid(size_x, (self._shapes.group, 1), times=times)

    def _groups(self, size_x: int) -> Grid:
        return Grid(size_x, (self._shapes.group, 1), is_grouped=True)

    def _launch(self, path: str, rows: Count, grid: Grid, *args: Any, **constants: object) -> None:
        """`path` is the files of a program, and then the kernel's name."""
        files, _, name = path.rpartition(" ")
        constants["DOT"] = f"DOT_{self._shapes.dot.upper()}"
        if grid.size_x:
            kernel = self._device.kernel(files, name, constants)
            self._commands.launch(self._op, kernel, rows, grid, args)

    def _by_vectors(self, path: str, out: ops.Buffer, *args: Any) -> None:
        vectors = out.width // LANES
        self._launch(path, self._rows(out), self._items(vectors), *args, self._buffer(out), vectors)

    def _transfer(self, op: ops.Collective) -> None:
        assert self._channel, "a program with collectives needs a communicator"
        commands, rows, staging = self._commands, self._rows(op.x), self._workspace.staging
        if not isinstance(op, ops.Receive):
            commands.copy(op, "Read", self._buffer(op.x), staging(op.x), rows, op.x.row_bytes)
            commands.wait(op, rows)
        commands.calls += transfer_calls(op, pointer(rows), self._channel, staging)
        if not isinstance(op, ops.Send):
            out = op.out if isinstance(op, ops.AllGather) else op.x
            commands.copy(op, "Write", self._buffer(out), staging(out), rows, out.row_bytes)

    def _embed(self, op: ops.Embed) -> None:
        table = self._workspace.matrix(op.table, op.out.width)
        grid, constants = self._items(op.out.width // BLOCK), format_constants(table.format)
        for part in table.buffers:
            args = *part, op.first_token, table.rows, float(op.scale), self._buffer(op.out)
            rows = self._rows(op.out)
            self._launch("tiles embed embed", rows, grid, self._step, *args, LANES=1, **constants)

    def _quantized_memory(self, x: ops.Buffer) -> cl.Buffer:
        """Returns the memory for the quantised copy of `x`, which the caller must fill."""
        self._quantized = x
        size = 16 + BLOCK * (4 if self._shapes.dot == "float" else 1)  # of a `Quantized` block
        return self._workspace.scratch("quantized", x.rows, x.slots * x.width // BLOCK * size)

    def _quantize(self, x: ops.Buffer) -> cl.Buffer:
        is_stale = self._quantized != x
        quantized, blocks = self._quantized_memory(x), x.width // BLOCK
        if is_stale:
            grid, args = self._items(blocks, x.slots), (self._buffer(x), quantized, blocks)
            self._launch("rowwise quantize_blocks", self._rows(x), grid, *args)
        return quantized

    def _add_norm(self, op: ops.AddNorm) -> None:
        held, blocks = self._buffer, op.out.width // BLOCK
        add = held(op.residual), op.branch and held(op.branch), float(op.branch_scale)
        norm = self._workspace.vector(op.weight, op.out.width), float(op.epsilon), float(op.gain)
        out = held(op.out), self._quantized_memory(op.out), blocks, cl.LocalMemory(4 * blocks)
        self._launch("rowwise add_norm", self._rows(op.out), self._groups(1), *add, *norm, *out)

    def _matmul(
        self,
        x: ops.Buffer,
        weight: str,
        out: ops.Buffer,
        layout: ExpertLayout | None = None,
        gating: int = 0,
    ) -> None:
        """Launches the GEMV and the GEMM kernel, of which a step's rows choose one.

        With a layout, the weights are those of the experts that were sorted last.
        """
        shapes, strips = self._shapes, out.width // LANES
        matrix = self._workspace.matrix(weight, x.width, out.width, layout or DENSE)
        source = self._quantize(x) if isinstance(matrix.format, IntegerFormat) else self._buffer(x)
        *_, order, row_groups = self._slots if layout else (None, None)
        routed = self._step, int(x.rows), row_groups, order, out.slots // x.slots, source
        for is_gemv in (True, False):
            lanes = shapes.gemv_lanes if is_gemv else shapes.gemm_lanes
            size, grid = self._matmul_grid(is_gemv, out.slots, len(layout.held) if layout else 1)
            grid = grid._replace(size_x=strips if is_gemv else out.width // lanes)
            constants = {"IS_GEMV": int(is_gemv), "LANES": lanes, "ROWS": size} | GELU
            path = f"tiles products matmul {'gemv' if is_gemv else 'gemm'}"
            for part in matrix.buffers:
                args = *routed, *part, strips, gating, self._buffer(out)
                options = constants | format_constants(matrix.format)
                self._launch(path, self._rows(x), grid, *args, **options)

    def _matmul_grid(self, is_gemv: bool, slots: int, experts: int) -> tuple[int, Grid]:
        """Returns the rows in a row group, and a grid that has room for every row group."""
        shapes = self._shapes
        if is_gemv:
            grid = Grid(1, (shapes.gemv_group, 1), is_grouped=True, max_rows=shapes.max_gemv_rows)
        else:
            grid = Grid(1, shapes.gemm_group, min_rows=shapes.max_gemv_rows + 1)
        size = GEMV_ROWS if is_gemv else shapes.gemm_rows
        if is_gemv and experts > 1:
            return size, grid._replace(times=slots)
        return size, grid._replace(times=slots, plus=experts * (size - 1), per=size)

    def _route(self, op: ops.Route) -> None:
        scores = self._buffer(op.scores), op.scores.width, op.experts, op.active, op.renormalize
        outputs = self._buffer(op.ids), self._buffer(op.weights), op.ids.width
        self._launch("experts route", self._rows(op.scores), self._items(1), *scores, *outputs)
        self._sorted = None

    def _sort(self, experts: ops.Experts) -> None:
        """Sorts the slots by expert, once for all the expert matmuls after a Route."""
        if experts == self._sorted:
            return
        ids, held, active, self._sorted = experts.ids, experts.held, experts.active, experts
        sizes = zip(Slots._fields, (4, 4, 32), strict=True)
        self._slots = Slots(*(self._workspace.scratch(n, ids.rows, k * active) for n, k in sizes))
        given = (
            self._step,
            int(ids.rows),
            self._buffer(ids),
            ids.width,
            active,
            held.start,
            len(held),
        )
        for is_gemv in (True, False):
            size, matmul_grid = self._matmul_grid(is_gemv, active, len(held))
            # One work-group, in the steps that run this matmul kernel.
            grid = matmul_grid._replace(size_x=1, group=(self._shapes.group, 1), is_grouped=True)
            grid = grid._replace(times=0, plus=1, per=1)
            args = *given, size, *self._slots, cl.LocalMemory(4 * len(held))
            self._launch("experts sort_by_expert", self._rows(ids), grid, *args)

    def _gated_matmul(
        self, op: ops.GatedMatmul | ops.ExpertGatedMatmul, layout: ExpertLayout | None = None
    ) -> None:
        self._matmul(op.x, op.gate, op.out, layout)
        self._matmul(op.x, op.up, op.out, layout, GATINGS[op.activation])

    def _expert_gated_matmul(self, op: ops.ExpertGatedMatmul) -> None:
        if op.experts.held:
            self._sort(op.experts)
            self._gated_matmul(op, ExpertLayout(op.experts.count, op.experts.held, op.interleave))

    def _expert_matmul(self, op: ops.ExpertMatmul) -> None:
        held, active = op.experts.held, op.experts.active
        if not held:
            self._by_vectors("rowwise clear", op.out)
            return
        self._sort(op.experts)
        results = ops.Buffer("results", op.out.width, op.out.rows, active)
        self._matmul(op.x, op.weight, results, ExpertLayout(op.experts.count, held))
        weights = self._buffer(op.weights), op.weights.width
        args = self._buffer(results), self._slots.chosen, *weights, active, held.start, len(held)
        self._by_vectors("experts weighted_sum", op.out, *args)

    def _sum_squares(self, op: ops.SumSquares) -> None:
        runs = op.runs.start, len(op.runs), op.width // LANES
        out = self._buffer(op.out), op.out.width, op.first_column
        args = self._buffer(op.x), op.x.width // LANES, *runs, *out
        self._launch("rowwise sum_squares", self._rows(op.x), self._items(len(op.runs)), *args)

    def _sharded_norm(self, op: ops.ShardedNorm) -> None:
        squares = self._buffer(op.squares), op.squares.width, op.columns.start, len(op.columns)
        args = self._workspace.vector(op.weight, op.x.width), *squares, op.size, float(op.epsilon)
        self._by_vectors("rowwise sharded_norm", op.x, *args)

    def _rope_store(self, op: ops.RopeStore) -> None:
        vector, width, norm = self._workspace.vector, op.cache.head_width, op.head_norm
        buffers = op.queries, op.keys, op.values
        biases = map(vector, op.biases or [None] * 3, (each.width for each in buffers))
        norms = vector(norm and norm.queries, width), vector(norm and norm.keys, width)
        sizes = (norm.size, float(norm.epsilon)) if norm else (0, 0.0)
        args = *map(self._buffer, buffers), *biases, *norms, *sizes
        for part in self._workspace.cache(op.cache):
            queries = 0 if part.first_head else op.queries.width // width
            grid, heads = self._items(part.heads + queries), (op.cache.heads, queries)
            rows = self._rows(op.queries)
            own = self._step, *part, *heads, self._inputs.rope_starts[op.rope], *args
            self._launch("attention rope_store", rows, grid, *own, **_cache_constants(op.cache))

    def _attend(self, op: ops.Attend) -> None:
        heads, window = op.queries.width // op.cache.head_width, op.cache.window or 1 << 30
        rows, scratch = self._rows(op.queries), self._workspace.scratch
        partial = scratch("parts of attention", op.out.rows, ATTENTION_PARTS * op.out.row_bytes)
        softmaxes = scratch("softmaxes", op.out.rows, ATTENTION_PARTS * heads * 8)
        queries = self._buffer(op.queries), heads, op.group, op.head_offset, float(op.scale), window
        for part in self._workspace.cache(op.cache):
            grid = self._groups(ATTENTION_PARTS * part.heads * -(-op.group // MAX_HEADS))
            args = self._step, *part, *queries, partial, softmaxes
            self._launch("attention attend", rows, grid, *args, **_cache_constants(op.cache))
        parts = partial, softmaxes, heads, op.cache.head_width, window
        grid, out = self._items(op.out.width // BLOCK), self._buffer(op.out)
        quantized = self._quantized_memory(op.out)
        joined = self._step, *parts, out, quantized
        self._launch("attention join_parts", rows, grid, *joined, **_cache_constants(op.cache))

    def _gated_norm(self, op: ops.GatedNorm) -> None:
        if op.head_width % BLOCK:
            raise ValueError("a head of a gated norm is not a whole number of blocks wide")
        weight, blocks = self._workspace.vector(op.weight, op.head_width), op.x.width // BLOCK
        norm = self._buffer(op.gate), weight, op.head_width // BLOCK, op.size, float(op.epsilon)
        out = self._buffer(op.x), self._quantized_memory(op.x), blocks, cl.LocalMemory(4 * blocks)
        self._launch("rowwise gated_norm", self._rows(op.x), self._groups(1), *norm, *out)

    def _causal_conv(self, op: ops.CausalConv) -> None:
        weight = self._workspace.vector(op.weight, op.x.width * op.taps)
        path, constants = "state causal_conv causal_conv", STATE_CONSTANTS | {"TAPS": op.taps}
        for part in self._workspace.state(op.state):
            grid = self._items(part.heads * op.head_width // 4)
            args = self._step, *part, weight, self._buffer(op.x), op.x.width // 4
            self._launch(path, self._inputs.scans, grid, *args, **constants)

    def _delta_rule(self, op: ops.DeltaRule) -> None:
        held, inputs = self._buffer, self._inputs
        items = 1 if self._shapes.group == 1 else LANES * KEY_PARTS
        keys = held(op.queries), held(op.keys), op.keys.width, op.group, op.head_offset
        decays = held(op.decay), op.decay.width, 0 if op.decays_per_channel else op.first_gate
        betas = held(op.beta), op.beta.width, op.first_gate
        constants = STATE_CONSTANTS | {
            "KEY_WIDTH": op.key_width,
            "DECAYS_PER_CHANNEL": int(op.decays_per_channel),
            "L2_EPSILON": f"{ops.L2_EPSILON}f",
            "PARTS": KEY_PARTS,
            "ITEMS": items,
        }
        for part in self._workspace.state(op.state):
            args = self._step, *part, *keys, held(op.values), op.values.width, *decays, *betas
            grid = Grid(part.heads * op.value_width // LANES, (items, 1), is_grouped=True)
            path, out = "state delta_rule delta_rule", (float(op.scale), held(op.out))
            self._launch(path, inputs.scans, grid, *args, *out, **constants)
            path, grid = "state delta_rule keep_drafts", self._items(part.heads * part.draft_floats)
            self._launch(path, inputs.scans_if_drafted, grid, *args, **constants)


def _cache_constants(cache: ops.Cache) -> dict[str, int]:
    return {
        "PARTS": ATTENTION_PARTS,
        "MAX_HEADS": MAX_HEADS,
        "IS_QUANTIZED": int(cache.is_quantized),
    }
