"""The argument records that Python passes to the collective kernels."""

from typing import NamedTuple

from spmd.kernels.runtime.abi import BytePtr, IntPtr, LongPtr

F32, F16, Q8, INT8 = range(4)  # the kinds of `wire.Wire`


class Instruction(NamedTuple):
    """A row of a script: call a C function, again and again until `done` is not zero."""

    function: int
    done: IntPtr
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0
    e: int = 0
    f: int = 0
    g: int = 0
    h: int = 0
    i: int = 0


class Cursor(NamedTuple):
    """What is left of a script."""

    next: BytePtr
    left: int


class PlayArgs(NamedTuple):
    rows: LongPtr
    script: LongPtr  # the Cursor to start from
    cursor: LongPtr
    other: LongPtr  # the Cursor of the other channel
    starts: int
    waits: int


class ConvertArgs(NamedTuple):
    """The fields that end in `step` are strides in bytes."""

    parts: BytePtr
    part_count: int
    part_step: int
    part_row_step: int
    part_block_step: int
    out: BytePtr
    out_row_step: int
    out_block_step: int
    rows: int
    blocks: int  # in a row


class BarrierArgs(NamedTuple):
    arrivals: LongPtr  # in shared memory: how often any rank has arrived
    awaited: LongPtr
    ranks: int
    done: IntPtr
