"""Lowers ops to launches of the OpenCL kernels."""

from collections.abc import Iterable

import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import MAX_TOP_K
from spmd.kernels.calls import transfer_calls
from spmd.kernels.communicator import Channel
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.opencl import attention, recurrent
from spmd.kernels.opencl.launcher import Launcher
from spmd.kernels.opencl.matmuls import Matmuls
from spmd.kernels.opencl.weights import format_constants
from spmd.kernels.runtime.abi import pointer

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
            case ops.Scale():
                self._by_vectors("rowwise scale", op.x, self._workspace.vector(op.weight, LANES))
            case ops.SoftCap():
                self._by_vectors("rowwise soft_cap", op.x, float(op.cap))
            case ops.Copy():
                self._copy(op)
            case ops.ConcatHeads():
                first, second = ((held(x), x.width // op.heads // 4) for x in (op.first, op.second))
                self._by_vectors("rowwise concat_heads", op.out, *first, *second, lanes=4)
            case ops.AddNorm():
                self._add_norm(op)
            case ops.Matmul():
                self._matmuls.multiply(op.x, [(each.weight, each.out) for each in (op, *fused)])
            case ops.HeadMatmul():
                self._matmuls.by_head(op)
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
            case ops.AddBias():
                self._matmuls.add_bias(op)
            case ops.AddExpertBiases():
                self._matmuls.add_expert_biases(op)
            case ops.RopeStore():
                attention.rope_store(self._launcher, op)
            case ops.Attend():
                attention.attend(self._launcher, op)
            case ops.MergeAttention():
                attention.merge(self._launcher, op)
            case ops.SigmoidGate():
                gate = held(op.gate), op.gate.width // LANES, op.is_per_row
                self._by_vectors("rowwise sigmoid_gate", op.x, *gate)
            case ops.ActivateAndMul():
                self._matmuls.activate(op.x, op.up, op.activation)
            case ops.GatedNorm():
                self._gated_norm(op)
            case ops.CausalConv():
                recurrent.causal_conv(self._launcher, op)
            case ops.Decay():
                vectors = (self._workspace.vector(name, op.x.width) for name in (op.bias, op.rate))
                self._by_vectors("rowwise decay", op.x, *vectors, ops.MIN_DECAY)
            case ops.DeltaRule():
                recurrent.delta_rule(self._launcher, op)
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
            out = op.out if isinstance(op, ops.AllGather | ops.AllToAll) else op.x
            commands.copy(op, "Write", self._buffer(out), staging(out), rows, out.row_bytes)

    def _copy(self, op: ops.Copy) -> None:
        keeps_outputs, spreads_outputs = op.x.rows < op.out.rows, op.x.rows > op.out.rows
        if spreads_outputs:  # so that later kernels never read what a fresh buffer holds
            self._by_vectors("rowwise clear", op.out)
        columns = op.x.width, op.first_column, op.first_out_column, op.columns
        source = self._buffer(op.x), *(each // LANES for each in columns)
        out, vectors = self._buffer(op.out), op.out.width // LANES
        rows = self._rows(op.x if spreads_outputs else op.out)
        args = self._step, keeps_outputs, spreads_outputs, *source, out, vectors
        self._launch("rowwise copy", rows, self._items(vectors), *args)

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

    def _gated_norm(self, op: ops.GatedNorm) -> None:
        if op.head_width % BLOCK:
            raise ValueError("a head of a gated norm is not a whole number of blocks wide")
        weight = self._workspace.vector(op.weight, op.head_width)
        norm = op.gate and self._buffer(op.gate), weight, op.size, float(op.epsilon)
        out = *self._launcher.with_copy(op.x), op.head_width // BLOCK
        grid = self._groups(op.x.width // op.head_width, 32)
        self._launch("rowwise gated_norm", self._rows(op.x), grid, *norm, *out)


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
