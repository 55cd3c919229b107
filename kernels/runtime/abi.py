"""What Python and compiled kernels agree on: pointers, argument records and the call table.

A kernel is `kernel(args, first, last, scratch, *constants)`. It does tasks `first` to `last` of
its call, and may use the calling thread's `scratch` memory.
"""

import ctypes
import struct
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class Pointer[Item]:
    """An address. As in C, adding to it moves by whole items."""

    if TYPE_CHECKING:

        def __add__(self, items: int) -> Self: ...
        def __getitem__(self, index: int) -> Item: ...
        def __setitem__(self, index: int, value: Item) -> None: ...


class BytePtr(Pointer[int]): ...


class HalfPtr(Pointer[int]): ...


class IntPtr(Pointer[int]): ...


class LongPtr(Pointer[int]): ...


class FloatPtr(Pointer[float]): ...


def pointer(array: NDArray[Any]) -> Any:
    """The address of an array, for a pointer field. The caller keeps the array alive."""
    return array.ctypes.data


def record(fields: tuple[Any, ...]) -> NDArray[np.int64]:
    """A NamedTuple laid out for a kernel: eight bytes a field."""
    kinds = "".join("d" if kind is float else "q" for kind in type(fields).__annotations__.values())
    return np.frombuffer(struct.pack(kinds, *fields), np.int64)


# Calling through CFUNCTYPE releases the GIL.
KernelFunction = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
)


class Kernel(NamedTuple):
    """A kernel, specialised for some constants: integers, or NamedTuples of them."""

    function: str  # "module:name"
    constants: tuple[Any, ...] = ()


class Call(NamedTuple):
    """A row of the call table. It has ceil(rows[0] / grain) * units tasks."""

    function: int
    args: BytePtr
    rows: LongPtr
    grain: int
    units: int
    overlaps: int  # whether the next call may start before this one has ended
    fuses: int  # whether each task of the next call needs only the same task of this one


class Table(NamedTuple):
    calls: BytePtr
    clock: LongPtr  # nanoseconds at the start of each of a step's calls, and at its end


class PoolArgs(NamedTuple):
    table: LongPtr  # the Table of the step under way
    tree: LongPtr  # see native/schedule.py; node 0 is no part of it, and serves the whole pool
    leaves: int  # a power of two
    threads: int


NODE_WORDS = 16  # two cache lines, since processors fetch them in pairs
PHASE, FIRST_CALL, LAST_CALL, TASKS, SLEEPERS, SEMAPHORE = 0, 1, 2, 3, 4, 8  # words of node 0
CLOSED = -1  # as a phase
