"""Turning ops into kernel calls over allocated memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels import ops
from spmd.kernels.backend import PAGE, Capacity, Weights
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.abi import Kernel, pointer
from spmd.kernels.cpu.inputs import Inputs
from spmd.kernels.cpu.pool import allocate
from spmd.kernels.formats import (
    BF16,
    BLOCK,
    F16,
    LANES,
    Floats,
    IntegerFormat,
    Matrix,
    WeightFormat,
)

ALL_ROWS = 1 << 40  # as a grain: the call has `units` tasks if it has any rows

# Gives the kernel and arguments of a collective, from its row count and its buffers' memory.
Link = Callable[
    [ops.Collective, abi.LongPtr, Callable[[ops.Buffer], abi.FloatPtr]],
    tuple[Kernel, tuple[Any, ...]],
]


class Planned(NamedTuple):
    """A call whose kernel is not loaded yet. See `abi.Call`."""

    op: ops.Op
    kernel: Kernel
    args: NDArray[np.int64]
    rows: abi.LongPtr
    grain: int
    units: int
    overlaps: bool = False


def native(function: str, *constants: Any) -> Kernel:
    return Kernel(f"spmd.kernels.cpu.native.{function}", constants)


def tile_code(format: WeightFormat) -> abi.TileCode:
    if isinstance(format, IntegerFormat):
        return abi.TileCode(format.tile_bytes, format.bits, 0)
    return abi.TileCode(format.tile_bytes, 0, {F16: abi.HALF, BF16: abi.BRAIN_HALF}[format])


class Lowering:
    """The calls of a program, and the owner of all the memory that they point into."""

    def __init__(
        self, program: ops.Program, weights: Weights, capacity: Capacity, link: Link | None
    ) -> None:
        self.inputs = Inputs(capacity, program.frequencies)
        self.calls: list[Planned] = []
        self.scratch_bytes = abi.MATMUL_SCRATCH_BYTES
        self._weights, self._capacity, self._link = weights, capacity, link
        self._buffers: dict[ops.Buffer, Floats] = {}
        self._rounded: dict[int, NDArray[np.uint8]] = {}
        self._last_rounded: tuple[ops.Buffer, int] | None = None
        self._caches = {
            cache: allocate((capacity.pages, PAGE, cache.bytes_per_token), np.uint8)
            for cache in program.caches
        }
        for self._op in program.ops:
            self._lower(self._op)

    def memory(self, buffer: ops.Buffer) -> Floats:
        if buffer not in self._buffers:
            if buffer.width % LANES:
                raise ValueError(f"{buffer} is not a whole number of vectors wide")
            self._buffers[buffer] = allocate((self._capacity.rows, buffer.width), np.float32)
        return self._buffers[buffer]

    def _at(self, buffer: ops.Buffer) -> Any:
        return pointer(self.memory(buffer))

    def _rows(self, buffer: ops.Buffer) -> Any:
        return pointer(self.inputs.counts[buffer.rows :])

    def _add(self, kernel: Kernel, args: Any, grain: int = abi.ROW_GRAIN, units: int = 1) -> None:
        """Every argument record starts with the count that its tasks are cut from."""
        self.calls.append(Planned(self._op, kernel, abi.record(args), args[0], grain, units))
        self._last_rounded = None

    def _lower(self, op: ops.Op) -> None:
        at, rows = self._at, self._rows
        match op:
            case ops.Embed():
                self._embed(op)
            case ops.Clear(out):
                self._add(native("rowwise:clear"), abi.ClearArgs(rows(out), at(out), out.width))
            case ops.AddNorm():
                self._add_norm(op)
            case ops.Matmul(x, weight, out):
                self._matmul(x, weight, out)
            case ops.GatedMatmul(x, gate, up, out):
                gates = ops.Buffer("gates", out.width, out.rows)
                self._matmul(x, gate, gates)
                self._matmul(x, up, out)
                self._add(
                    native("rowwise:gate"), abi.GateArgs(rows(out), at(gates), at(out), out.width)
                )
            case ops.RopeStore():
                self._rope_store(op)
            case ops.Attend():
                self._attend(op)
            case ops.KeepOutputs(x, out):
                sources = pointer(self.inputs.output_rows)
                self._add(
                    native("rowwise:copy"),
                    abi.CopyArgs(rows(out), at(x), sources, at(out), out.width),
                )
            case ops.AllReduce(x) | ops.AllGather(x):
                assert self._link, "a program with collectives needs a link"
                self._add(*self._link(op, rows(x), at), grain=ALL_ROWS)

    def _matrix(self, name: str, columns: int) -> Matrix:
        matrix = self._weights[name]
        if not isinstance(matrix, Matrix) or matrix.columns != columns:
            raise ValueError(f"{name} is not a matrix of {columns} columns")
        return matrix

    def _vector(self, name: str, width: int) -> Any:
        vector = self._weights[name]
        if isinstance(vector, Matrix) or vector.shape != (width,) or vector.dtype != np.float32:
            raise ValueError(f"{name} is not a vector of {width} floats")
        return pointer(vector)

    def _embed(self, op: ops.Embed) -> None:
        table = self._matrix(op.table, op.out.width)
        args = abi.EmbedArgs(
            rows=self._rows(op.out),
            tokens=pointer(self.inputs.tokens),
            table=pointer(table.data),
            first_token=op.first_token,
            token_count=table.rows,
            out=self._at(op.out),
            width=op.out.width,
        )
        self._add(native("rowwise:embed", tile_code(table.format)), args)

    def _add_norm(self, op: ops.AddNorm) -> None:
        args = abi.AddNormArgs(
            rows=self._rows(op.out),
            residual=self._at(op.residual),
            branch=self._at(op.branch or op.residual),
            has_branch=op.branch is not None,
            weight=self._vector(op.weight, op.out.width),
            epsilon=op.epsilon,
            out=self._at(op.out),
            width=op.out.width,
        )
        self._add(native("rowwise:add_norm"), args)

    def _matmul(self, x: ops.Buffer, weight: str, out: ops.Buffer) -> None:
        matrix = self._matrix(weight, x.width)
        if matrix.rows != out.width:
            raise ValueError(f"{weight} does not have {out.width} rows")
        if isinstance(matrix.format, IntegerFormat):
            module, source, rounded = (
                "integer_matmul",
                self._round(x, matrix.format),
                self._last_rounded,
            )
        else:
            module, source, rounded = "float_matmul", self._at(x), None
        panels, strips, _ = matrix.data.shape
        args = abi.MatmulArgs(
            rows=self._rows(out),
            x=source,
            weights=pointer(matrix.data),
            out=self._at(out),
            panels=panels,
            strips=strips,
            run_tiles=matrix.panel_width // BLOCK,
        )
        self._add(native(f"{module}:matmul", tile_code(matrix.format)), args, ALL_ROWS, strips)
        self._last_rounded = rounded

    def _round(self, x: ops.Buffer, format: IntegerFormat) -> Any:
        """Matmuls that follow each other on one input share its rounding, and need no barrier."""
        if x.width not in self._rounded:
            shape = (self._capacity.rows, x.width // BLOCK, abi.ROUNDED_BYTES)
            self._rounded[x.width] = allocate(shape, np.uint8)
        rounded = pointer(self._rounded[x.width])
        if self._last_rounded == (x, format.zero):
            self.calls[-1] = self.calls[-1]._replace(overlaps=True)
        else:
            args = abi.RoundArgs(self._rows(x), self._at(x), rounded, x.width, format.zero)
            self._add(native("rowwise:round_blocks"), args)
            self._last_rounded = (x, format.zero)
        return rounded

    def _rope_store(self, op: ops.RopeStore) -> None:
        args = abi.RopeStoreArgs(
            rows=self._rows(op.queries),
            slots=pointer(self.inputs.slots),
            turns=pointer(self.inputs.turns),
            queries=self._at(op.queries),
            keys=self._at(op.keys),
            values=self._at(op.values),
            cache=pointer(self._caches[op.cache]),
            query_heads=op.queries.width // op.cache.head_width,
            cache_heads=op.cache.heads,
            head_width=op.cache.head_width,
        )
        self._add(native("attention:rope_store"), args)

    def _attend(self, op: ops.Attend) -> None:
        args = abi.AttendArgs(
            span_count=pointer(self.inputs.span_count),
            spans=pointer(self.inputs.spans),
            queries=self._at(op.queries),
            cache=pointer(self._caches[op.cache]),
            out=self._at(op.out),
            query_heads=op.queries.width // op.cache.head_width,
            cache_heads=op.cache.heads,
            head_width=op.cache.head_width,
            group=op.group,
            skew=op.skew,
            scale=op.scale,
        )
        self._add(native("attention:attend"), args, grain=1, units=op.cache.heads)
        needed = abi.attend_scratch_bytes(op.group, op.cache.head_width)
        self.scratch_bytes = max(self.scratch_bytes, needed)
