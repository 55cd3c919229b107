"""A Program's collectives, as calls to MPI's Allreduce and Allgatherv."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.comm.abi import AllGatherArgs, AllReduceArgs
from spmd.comm.world import MPI, World
from spmd.kernels import ops
from spmd.kernels.cpu.abi import FloatPtr, Kernel, LongPtr, pointer


class Traffic(NamedTuple):
    """Payload in bytes: what a rank hands to MPI, and what it gets back from other ranks."""

    sent: int
    received: int


def traffic_per_row(program: ops.Program) -> dict[ops.Rows, Traffic]:
    totals = {rows: np.zeros(2, int) for rows in ops.Rows}
    for op in program.collectives:
        received = op.out.width - op.x.width if isinstance(op, ops.AllGather) else op.x.width
        totals[op.x.rows] += (4 * op.x.width, 4 * received)
    return {rows: Traffic(*total.tolist()) for rows, total in totals.items()}


class MpiLink:
    """The CPU backend's `Link`. All ranks must make it together."""

    def __init__(self, world: World) -> None:
        self._comm = world.comm.Dup()
        self._comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)  # a kernel has nobody to return one to
        self._library = ctypes.CDLL(MPI.__file__)
        self._layouts: list[NDArray[np.int32]] = []

    def __call__(
        self, op: ops.Collective, rows: LongPtr, at: Callable[[ops.Buffer], FloatPtr]
    ) -> tuple[Kernel, tuple[Any, ...]]:
        handles = {"float_type": _word(MPI.FLOAT.handle), "comm": _word(self._comm.handle)}
        if isinstance(op, ops.AllReduce):
            return Kernel("spmd.comm.native:all_reduce"), AllReduceArgs(
                rows=rows,
                x=at(op.x),
                width=op.x.width,
                function=self._address("MPI_Allreduce"),
                in_place=_word(MPI.Get_address(MPI.IN_PLACE)),
                sum_op=_word(MPI.SUM.handle),
                **handles,
            )
        layout = np.array([op.widths, np.cumsum([0, *op.widths[:-1]])], np.int32)
        self._layouts.append(layout)
        return Kernel("spmd.comm.native:all_gather"), AllGatherArgs(
            rows=rows,
            x=at(op.x),
            width=op.x.width,
            out=at(op.out),
            out_width=op.out.width,
            widths=pointer(layout[0]),
            starts=pointer(layout[1]),
            function=self._address("MPI_Allgatherv"),
            **handles,
        )

    def _address(self, name: str) -> int:
        return ctypes.cast(self._library[name], ctypes.c_void_p).value or 0


def _word(handle: int) -> int:
    """MPICH's handles may be negative ints, which mpi4py gives as huge unsigned numbers."""
    return ctypes.c_int64(handle).value
