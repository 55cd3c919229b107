"""Lowers ops to launches of the OpenCL kernels."""

from collections.abc import Iterable

import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT, MAX_TOP_K
from spmd.kernels.calls import transfer_calls
from spmd.kernels.communicator import Channel
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.opencl.commands import Grid
from spmd.kernels.opencl.inputs import BLOCK_ROWS
from spmd.kernels.opencl.launcher import Launcher
from spmd.kernels.opencl.matmuls import Matmuls
from spmd.kernels.opencl.shapes import ATTENTION_PARTS, KEY_PARTS
from spmd.kernels.opencl.weights import format_constants
from spmd.kernels.runtime.abi import pointer
from spmd.kernels.step_rows import NO_SLOT

ATTENTION = "lanes kv_cache attention"
MAX_HEADS = 4  # the query heads that one work-group of `attend` in attention.cl takes
MANY_BLOCKS = 16  # with so many query blocks, a GPU has work items to spare
STATE_CONSTANTS = {"MAX_DRAFT": MAX_DRAFT, "NO_SLOT": NO_SLOT}
MAX_CANDIDATES = 2 * MAX_TOP_K - 1
BINS = 2 * MAX_TOP_K  # see top_k.cl
# These keep track of the quantised copies that they outdate. Other ops outdate them all.
MATMULS = ops.Matmul, ops.GatedMatmul, ops.Route, ops.ExpertGatedMatmul, ops.ExpertMatmul


class Lowering:
    def __init__(self, launcher: Launcher, channel: Channel | None) -> None:
        self._launcher, self._matmuls, self._channel = launcher, Matmuls(launcher), channel
        self._shapes, self._workspace = launcher.shapes, launcher.workspace
        self._inputs, self._step = launcher.inputs, launcher.inputs.buffer
        self._launch, self._by_vectors = launcher.launch, launcher.by_vectors
        self._rows, self._items, self._groups = launcher.rows, launcher.items, launcher.groups
        self._buffer = launcher.workspace.buffer

    def lower(self, program: Iterable[ops.Op]) -> None:
        for op, fused in _with_fused_matmuls(program):
            self._launcher.op = op
            if not isinstance(op, MATMULS):
                self._launcher.up_to_date.clear()
            self._lower(op, fused)

    def top_k_filter(self, logits: ops.Buffer, candidates: cl.Buffer) -> None:
        shares, scratch = 1 if self._shapes.is_for_processor else 32, self._workspace.scratch
        maximums = scratch("maximums of bins", logits.rows, 4 * shares * BINS)
        thresholds = scratch("thresholds", logits.rows, 4)
        args = self._step, self._buffer(logits), logits.width, maximums, thresholds, candidates
        sizes = {"BINS": BINS, "SHARES": shares, "MAX_CANDIDATES": MAX_CANDIDATES}
        for name, grid in (
            ("find_maximums", self._items(shares * BINS)),
            ("find_threshold", self._groups(1, BINS)),
            ("find_candidates", self._items(shares * BINS)),
        ):
            self._launch(f"top_k {name}", self._inputs.filtered, grid, *args, **sizes)

    def _lower(self, op: ops.Op, fused: list[ops.Matmul]) -> None:
        held = self._buffer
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
                self._matmuls.multiply(op.x, [(each.weight, each.out) for each in (op, *fused)])
            case ops.GatedMatmul() | ops.ExpertGatedMatmul():
                self._matmuls.gated(op)
            case ops.SumSquares():
                self._sum_squares(op)
            case ops.ShardedNorm():
                self._sharded_norm(op)
            case ops.Route():
                self._matmuls.route(op)
            case ops.ExpertMatmul():
                self._matmuls.weighted(op)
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

    def _transfer(self, op: ops.Collective) -> None:
        assert self._channel, "a program with collectives needs a communicator"
        commands, rows, staging = self._launcher.commands, self._rows(op.x), self._workspace.staging
        if not isinstance(op, ops.Receive):
            commands.copy(op, "Read", self._buffer(op.x), staging(op.x), rows, op.x.row_bytes)
            commands.wait(op, rows)
        commands.calls += transfer_calls(op, pointer(rows), self._channel, staging)
        if not isinstance(op, ops.Send):
            out = op.out if isinstance(op, ops.AllGather) else op.x
            commands.copy(op, "Write", self._buffer(out), staging(out), rows, out.row_bytes)

    def _embed(self, op: ops.Embed) -> None:
        table = self._workspace.matrix(op.table, op.out.width)
        grid, constants = self._items(op.out.width // 4), format_constants(table.format)
        for part in table.buffers:
            args = *part, op.first_token, table.rows, float(op.scale), self._buffer(op.out)
            rows, path = self._rows(op.out), "lanes tiles embed embed"
            self._launch(path, rows, grid, self._step, *args, LANES=1, **constants)

    def _add_norm(self, op: ops.AddNorm) -> None:
        held, blocks = self._buffer, op.out.width // BLOCK
        add = held(op.residual), op.branch and held(op.branch), float(op.branch_scale)
        norm = self._workspace.vector(op.weight, op.out.width), float(op.epsilon), float(op.gain)
        out = *self._launcher.with_copy(op.out), blocks, cl.LocalMemory(16 * blocks)
        self._launch("rowwise add_norm", self._rows(op.out), self._groups(1), *add, *norm, *out)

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
            grid, heads = self._groups(2 * part.heads + queries, 32), (op.cache.heads, queries)
            own = self._step, *part, *heads, self._inputs.rope_starts[op.rope], *args
            rows, constants = self._rows(op.queries), self._attention_constants(op.cache)
            self._launch(f"{ATTENTION} rope_store", rows, grid, *own, **constants)

    def _attend(self, op: ops.Attend) -> None:
        heads, window = op.queries.width // op.cache.head_width, op.cache.window or 1 << 30
        blocks, scratch = self._inputs.query_blocks, self._workspace.scratch
        partial = scratch("parts of attention", op.out.rows, ATTENTION_PARTS * op.out.row_bytes)
        softmaxes = scratch("softmaxes", op.out.rows, ATTENTION_PARTS * heads * 8)
        queries = self._buffer(op.queries), heads, op.group, op.head_offset, float(op.scale), window
        path, constants = f"{ATTENTION} attend", self._attention_constants(op.cache)
        for part in self._workspace.cache(op.cache):
            grid = self._groups(ATTENTION_PARTS * part.heads * -(-op.group // MAX_HEADS), 256)
            args = self._step, *part, *queries, partial, softmaxes
            if not self._shapes.is_for_processor:
                many, sharing = grid._replace(min_rows=MANY_BLOCKS), constants | {"SHARED": 4}
                self._launch(path, blocks, many, *args, **sharing)
                grid = grid._replace(max_rows=MANY_BLOCKS - 1)
            self._launch(path, blocks, grid, *args, **constants)
        parts = self._step, partial, softmaxes, window
        self._launcher.by_spans(f"{ATTENTION} join_parts", op.out, *parts, **constants)

    def _attention_constants(self, cache: ops.Cache) -> dict[str, int]:
        return {
            "WIDTH": cache.head_width,
            "IS_QUANTIZED": int(cache.is_quantized),
            "LANES": LANES if self._shapes.is_for_processor else 4,
            "PARTS": ATTENTION_PARTS,
            "MAX_HEADS": MAX_HEADS,
            "BLOCK_ROWS": BLOCK_ROWS,
            "SHARED": 1,
        }

    def _gated_norm(self, op: ops.GatedNorm) -> None:
        if op.head_width % BLOCK:
            raise ValueError("a head of a gated norm is not a whole number of blocks wide")
        weight = self._workspace.vector(op.weight, op.head_width)
        norm = self._buffer(op.gate), weight, op.size, float(op.epsilon)
        out = *self._launcher.with_copy(op.x), op.head_width // BLOCK
        grid = self._groups(op.x.width // op.head_width, 32)
        self._launch("rowwise gated_norm", self._rows(op.x), grid, *norm, *out)

    def _causal_conv(self, op: ops.CausalConv) -> None:
        weight = self._workspace.vector(op.weight, op.x.width * op.taps)
        path, constants = "state causal_conv causal_conv", STATE_CONSTANTS | {"TAPS": op.taps}
        for part in self._workspace.state(op.state):
            grid = self._items(part.heads * op.head_width // 4)
            args = self._step, *part, weight, self._buffer(op.x), op.x.width // 4
            self._launch(path, self._inputs.scans, grid, *args, **constants)

    def _delta_rule(self, op: ops.DeltaRule) -> None:
        held, inputs = self._buffer, self._inputs
        items = 1 if self._shapes.is_for_processor else LANES * KEY_PARTS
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


def _with_fused_matmuls(program: Iterable[ops.Op]) -> list[tuple[ops.Op, list[ops.Matmul]]]:
    """Gives a Matmul those that follow it, if they read the same buffer and write other ones."""
    found: list[tuple[ops.Op, list[ops.Matmul]]] = []
    for op in program:
        if found and isinstance(op, ops.Matmul) and isinstance(first := found[-1][0], ops.Matmul):
            fused = found[-1][1]
            if op.x == first.x and all(op.out != each.out for each in (first, *fused)):
                fused.append(op)
                continue
        found.append((op, []))
    return found
