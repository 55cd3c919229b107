"""Transposing 16 by 16 items in registers. Steps are the items from one row to the next."""

from llvmlite import ir

from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr, HalfPtr
from spmd.kernels.runtime.native.language import Builder, Value, instruction
from spmd.kernels.runtime.native.vector import OCTETS, SHORTS, lanes_of


def _transpose(
    b: Builder, kind: ir.Type, x: Value, step: Value, out: Value, out_step: Value
) -> None:
    """Each round swaps one bit of a row's number with one of a column's.

    Rounds interleave within each half of a vector, which x86 does in one instruction.
    """

    def row(start: Value, step: Value, n: int) -> Value:
        return b.bitcast(b.gep(start, [b.mul(step, step.type(n))]), kind.as_pointer())

    half = LANES // 2
    rows = [b.load(row(x, step, n), align=1) for n in range(LANES)]
    zips = [
        [
            start + first + n + LANES * second
            for start in (0, half)
            for n in range(4)
            for second in (0, 1)
        ]
        for first in (0, 4)
    ]
    for _ in range(3):
        pairs = ((rows[start + n], rows[start + n + 4]) for start in (0, half) for n in range(4))
        rows = [lanes_of(b, low, lanes, high) for low, high in pairs for lanes in zips]
    for n in range(LANES):
        lanes = [n // half * half + i + LANES * second for second in (0, 1) for i in range(half)]
        column = lanes_of(b, rows[n % half], lanes, rows[half + n % half])
        b.store(column, row(out, out_step, n), align=1)


@instruction
def transpose_block(b: Builder, x: BytePtr, step: int, out: BytePtr, out_step: int) -> None:
    _transpose(b, OCTETS, x, step, out, out_step)


@instruction
def transpose_half_block(b: Builder, x: HalfPtr, step: int, out: HalfPtr, out_step: int) -> None:
    _transpose(b, SHORTS, x, step, out, out_step)
