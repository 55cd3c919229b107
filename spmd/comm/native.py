"""Kernels that call MPI from inside a compiled step."""

from spmd.comm.abi import AllGatherArgs, AllReduceArgs
from spmd.kernels.cpu.abi import BytePtr
from spmd.kernels.cpu.native.language import inline
from spmd.kernels.cpu.native.memory import call_address


@inline
def all_reduce(a: AllReduceArgs, first: int, last: int, scratch: BytePtr) -> None:
    call_address(a.function, a.in_place, a.x, a.rows[0] * a.width, a.float_type, a.sum_op, a.comm)


@inline
def all_gather(a: AllGatherArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in range(a.rows[0]):
        x, out, kind = a.x + row * a.width, a.out + row * a.out_width, a.float_type
        call_address(a.function, x, a.width, kind, out, a.widths, a.starts, kind, a.comm)
