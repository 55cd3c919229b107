"""Runs a script from inside a compiled step. It can stop at any wait, and resume later."""

from spmd.comm.native.abi import BarrierArgs, Cursor, Instruction, PlayArgs
from spmd.kernels.runtime.abi import BytePtr, LongPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import call_address, reader
from spmd.kernels.runtime.native.waiting import atomic_add, atomic_load, back_off

INSTRUCTION_BYTES = 8 * len(Instruction._fields)
read_cursor, read_instruction = reader(Cursor), reader(Instruction)


@inline
def advance(cursor: LongPtr) -> bool:
    """Goes as far as it can without waiting. Returns whether it has moved."""
    before = cursor[1]
    while cursor[1] > 0:
        x = read_instruction(read_cursor(cursor).next)
        # The C calling conventions of Linux let a function ignore arguments that it does not take.
        call_address(x.function, x.a, x.b, x.c, x.d, x.e, x.f, x.g, x.h, x.i)
        if not x.done[0]:
            break
        cursor[0], cursor[1] = cursor[0] + INSTRUCTION_BYTES, cursor[1] - 1
    return cursor[1] < before


@inline
def play(args: PlayArgs, first: int, last: int, scratch: BytePtr) -> None:
    if args.starts:
        args.cursor[0], args.cursor[1] = args.script[0], args.script[1]
    advance(args.cursor)
    tries = 0
    while args.waits and args.cursor[1] > 0:
        back_off(tries)
        tries = 0 if advance(args.cursor) | advance(args.other) else tries + 1


@inline
def barrier(args: BarrierArgs, arrives: int, _: int, scratch: BytePtr) -> None:
    """A barrier among the ranks of a host, in two calls: one to arrive, and one to poll."""
    if arrives:
        args.awaited[0] += args.ranks
        atomic_add(args.arrivals, 1)
    args.done[0] = atomic_load(args.arrivals) >= args.awaited[0]
