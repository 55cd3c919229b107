"""The argument records of the collective kernels. MPI's handles travel as integers."""

from typing import NamedTuple

from spmd.kernels.cpu.abi import FloatPtr, IntPtr, LongPtr


class AllReduceArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    function: int
    in_place: int
    float_type: int
    sum_op: int
    comm: int


class AllGatherArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    out: FloatPtr
    out_width: int
    widths: IntPtr
    starts: IntPtr
    function: int
    float_type: int
    comm: int
