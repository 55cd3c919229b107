"""Lowers the matmuls, dense and of experts. A step's rows choose among each one's kernels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.calls import ALL_ROWS
from spmd.kernels.formats import LANES, IntegerFormat, WeightFormat
from spmd.kernels.opencl.commands import Grid
from spmd.kernels.opencl.launcher import Launcher
from spmd.kernels.opencl.shapes import GEMV_ROWS
from spmd.kernels.opencl.weights import DENSE, ExpertLayout, MatrixBuffer, format_constants

TARGETS = 4  # of one launch
DOWN = 4  # see tiled_gemm.cl
NO_IDS = None, 0, 0, 0


class Target(NamedTuple):
    """See matmul.cl."""

    matrix: MatrixBuffer
    out: cl.Buffer | None
    strips: int


class Variant(NamedTuple):
    """One of a matmul's kernels."""

    path: str
    grid: Grid
    args: Sequence[Any]  # after those that they all take
    constants: dict[str, int]


NO_TARGET = Target(MatrixBuffer(None, None, None, 0, 0, 0, 0), None, 0)


class Matmuls:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._shapes = launcher, launcher.shapes
        self._workspace, self._buffer = launcher.workspace, launcher.workspace.buffer
        self._sorted: ops.Experts | None = None  # whose row groups are up to date

    def multiply(
        self,
        x: ops.Buffer,
        products: Sequence[tuple[str, ops.Buffer]],
        experts: ops.Experts | None = None,
        interleave: int = 0,
    ) -> None:
        """`products` are weights and their outputs. Those of one format share their launches."""
        layout = ExpertLayout(experts.count, experts.held, interleave) if experts else DENSE
        by_format = defaultdict[WeightFormat, list[Target]](list)
        for weight, out in products:
            matrix = self._workspace.matrix(weight, x.width, out.width, layout)
            own = self._buffer(out), out.width // LANES
            by_format[matrix.format] += (Target(each, *own) for each in matrix.buffers)
        for format, targets in by_format.items():
            for some in batched(targets, TARGETS):
                self._launch(x, format, some, out.slots // x.slots, experts)
        self._launcher.up_to_date -= {out for _, out in products}

    def by_head(self, op: ops.HeadMatmul) -> None:
        """A row's heads are its slots, and each one goes to the expert of its own number."""
        x, out = (replace(b, width=b.width // op.heads, slots=op.heads) for b in (op.x, op.out))
        ids = ops.Buffer(f"ids of {op.heads} heads", -(-op.heads // LANES) * LANES, x.rows)
        self._workspace.fill(ids, np.arange(ids.width, dtype=np.float32))
        self.multiply(x, [(op.weight, out)], ops.Experts(op.heads, op.heads, range(op.heads), ids))

    def gated(self, op: ops.GatedMatmul | ops.ExpertGatedMatmul) -> None:
        up = replace(op.out, name="up")
        products = (op.gate, op.out), (op.up, up)
        if isinstance(op, ops.GatedMatmul):
            self.multiply(op.x, products)
        elif op.experts.held:
            self.multiply(op.x, products, op.experts, op.interleave)
            if op.biases:
                self._add_gated_biases(op.experts, op.biases, op.out, up)
        self.activate(op.out, up, op.activation, op.limit)

    def activate(
        self, x: ops.Buffer, up: ops.Buffer, activation: ops.Activation, limit: float = math.inf
    ) -> None:
        kinds = (activation == each for each in ("gelu_tanh", "swiglu_oai"))
        self._launcher.by_spans("rowwise activate", x, self._buffer(up), *kinds, float(limit))

    def add_bias(self, op: ops.AddBias) -> None:
        bias = self._workspace.vector(op.bias, op.x.width)
        self._launcher.by_vectors("rowwise add_bias", op.x, bias)

    def add_expert_biases(self, op: ops.AddExpertBiases) -> None:
        routing = self._buffer(op.ids), self._buffer(op.weights), op.ids.width, op.active
        bias = self._workspace.vector(op.bias, op.experts * op.x.width)
        self._launcher.by_vectors("experts add_expert_biases", op.x, *routing, bias, lanes=4)

    def route(self, op: ops.Route) -> None:
        scores = self._buffer(op.scores), op.scores.width
        choice = op.experts, op.active, op.renormalize, op.scoring == "sigmoid"
        numbers = op.groups, op.active_groups, float(op.scale), ops.MIN_TOTAL
        names = op.bias, op.selection_bias, op.expert_scales
        vectors = (self._workspace.vector(name, op.scores.width) for name in names)
        outputs = self._buffer(op.ids), self._buffer(op.weights), op.ids.width
        shared = (cl.LocalMemory(4 * n) for n in (op.experts, op.experts, op.groups, op.active))
        args = *scores, *choice, *numbers, *vectors, *outputs, *shared
        launcher, self._sorted = self._launcher, None
        launcher.launch("experts route", launcher.rows(op.scores), launcher.groups(1), *args)

    def weighted(self, op: ops.ExpertMatmul) -> None:
        launcher, experts = self._launcher, op.experts
        launcher.up_to_date.discard(op.out)
        if not experts.held:
            launcher.by_vectors("rowwise clear", op.out)
            return
        results = ops.Buffer("results", op.out.width, op.out.rows, experts.active)
        self.multiply(op.x, [(op.weight, results)], experts)
        weights = self._buffer(op.weights), op.weights.width
        args = self._buffer(results), *self._ids(experts), len(experts.held), *weights
        launcher.by_vectors("experts weighted_sum", op.out, *args, lanes=4)

    def _add_gated_biases(
        self, experts: ops.Experts, biases: ops.GatedBiases, gates: ops.Buffer, ups: ops.Buffer
    ) -> None:
        launcher, size = self._launcher, experts.count * biases.width
        vectors = (self._workspace.vector(name, size) for name in (biases.gate, biases.up))
        given = *self._ids(experts)[:3], *vectors, biases.width // 4, biases.first_column // 4
        out = self._buffer(gates), self._buffer(ups), gates.width // 4
        grid = launcher.items(gates.width // 4)._replace(times=gates.slots)
        launcher.launch("experts add_gated_biases", launcher.rows(gates), grid, *given, *out)

    def _launch(
        self,
        x: ops.Buffer,
        format: WeightFormat,
        targets: Sequence[Target],
        slots: int,
        experts: ops.Experts | None,
    ) -> None:
        launcher = self._launcher
        source = launcher.quantized(x) if isinstance(format, IntegerFormat) else self._buffer(x)
        common: list[Any] = [launcher.inputs.buffer, int(x.rows), source, slots]
        for matrix, out, strips in [*targets, *[NO_TARGET] * (TARGETS - len(targets))]:
            common += *matrix, out, strips
        for path, grid, args, own in self._variants(sum(t.strips for t in targets), experts):
            path, constants = f"lanes tiles products matmul {path}", format_constants(format) | own
            launcher.launch(path, launcher.rows(x), grid, *common, *args, **constants)

    def _variants(self, strips: int, experts: ops.Experts | None) -> Iterator[Variant]:
        shapes = self._shapes
        has_gemm = bool(experts) or strips >= shapes.min_gemm_strips
        most = shapes.max_gemv_rows if has_gemm else ALL_ROWS
        grid = Grid(strips, (shapes.gemv_group, 1), is_grouped=True, max_rows=most)
        constants = {"LANES": shapes.gemv_lanes, "ROWS": GEMV_ROWS, "AHEAD": shapes.gemv_unroll}
        if experts:
            grid = grid._replace(times=experts.active)
            yield Variant("gemv gemv", grid, self._ids(experts), constants)
        else:
            yield Variant("gemv gemv", grid._replace(max_rows=1), NO_IDS, constants)
            grid = grid._replace(min_rows=2, plus=GEMV_ROWS - 1, per=GEMV_ROWS)
            yield Variant("gemv gemv_rows", grid, (), constants)
        if has_gemm:
            yield self._gemm(strips, experts)

    def _gemm(self, strips: int, experts: ops.Experts | None) -> Variant:
        shapes = self._shapes
        items, size = strips * LANES // shapes.gemm_lanes, shapes.gemm_rows
        constants = {"LANES": shapes.gemm_lanes, "ROWS": shapes.gemm_rows, "AHEAD": 1}
        if shapes.is_for_processor:
            path, grid = "gemm gemm", Grid(items, (1, shapes.gemm_group))
        else:
            path, grid = "tiled_gemm tiled_gemm", Grid(items * DOWN, (shapes.gemm_group, 1))
            constants |= {"IS_TILED": 1, "GROUP": shapes.gemm_group}
            size *= DOWN
        # There is room for every row group, should each expert's last have only one row.
        slots, held = (experts.active, len(experts.held)) if experts else (1, 1)
        grid = grid._replace(min_rows=shapes.max_gemv_rows + 1)
        grid = grid._replace(times=slots, plus=held * (size - 1), per=size)
        return Variant(
            path, grid, self._sort(experts, size) if experts else (None, None), constants
        )

    def _sort(self, experts: ops.Experts, size: int) -> tuple[cl.Buffer, cl.Buffer]:
        """Returns the row groups and the order, which serve all the matmuls after a Route."""
        launcher, kind, held = self._launcher, experts.ids.rows, len(experts.held)
        row_groups = self._workspace.scratch("row groups", kind, 32 * experts.active)
        order = self._workspace.scratch("order of slots", kind, 4 * experts.active)
        if experts != self._sorted:
            grid = launcher.groups(1)._replace(times=0, plus=1)
            grid = grid._replace(min_rows=self._shapes.max_gemv_rows + 1)
            given = launcher.inputs.buffer, int(kind), *self._ids(experts), held, size
            args = *given, row_groups, order, *[cl.LocalMemory(4 * held)] * 2
            launcher.launch("experts sort_by_expert", launcher.rows(experts.ids), grid, *args)
            self._sorted = experts
        return row_groups, order

    def _ids(self, experts: ops.Experts) -> tuple[cl.Buffer, int, int, int]:
        return self._buffer(experts.ids), experts.ids.width, experts.active, experts.held.start
