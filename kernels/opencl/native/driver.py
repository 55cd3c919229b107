"""Calls to the OpenCL driver. Each is one task of the call table."""

from spmd.kernels.opencl.native.abi import (
    ENDED,
    EVENT_WORDS,
    QUEUED,
    STARTED,
    CopyArgs,
    LaunchArgs,
    QueueArgs,
    TimesArgs,
)
from spmd.kernels.runtime.abi import BytePtr, LongPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_longs, call_address


@inline
def keep_first_error(failure: LongPtr, status: int) -> None:
    if failure[0] == 0:
        failure[0] = status


@inline
def launch(args: LaunchArgs, first: int, last: int, scratch: BytePtr) -> None:
    if args.min_rows <= args.rows[0] <= args.max_rows:
        grid, size_y = as_longs(scratch), (args.rows[0] * args.times + args.plus) // args.per
        grid[0], grid[1] = args.size_x, (size_y + args.group_y - 1) // args.group_y * args.group_y
        grid[2], grid[3] = args.group_x, args.group_y
        status = call_address(
            args.function, args.queue, args.kernel, 2, 0, grid, grid + 2, 0, 0, args.event
        )
        keep_first_error(args.failure, status)


@inline
def copy(args: CopyArgs, first: int, last: int, scratch: BytePtr) -> None:
    """Enqueues a copy to or from the device, and does not wait for it."""
    size = args.rows[0] * args.row_bytes
    keep_first_error(
        args.failure,
        call_address(
            args.function, args.queue, args.buffer, 0, 0, size, args.host, 0, 0, args.event
        ),
    )


@inline
def call_on_queue(args: QueueArgs, first: int, last: int, scratch: BytePtr) -> None:
    keep_first_error(args.failure, call_address(args.function, args.queue))


@inline
def read_times(args: TimesArgs, first: int, last: int, scratch: BytePtr) -> None:
    """Turns the events of a step that has ended into their times."""
    for n in range(args.commands):
        event = args.events + n * EVENT_WORDS
        event[1], event[2], event[3] = 0, 0, 0
        if event[0]:
            call_address(args.query, event[0], QUEUED, 8, event + 1, 0)
            call_address(args.query, event[0], STARTED, 8, event + 2, 0)
            call_address(args.query, event[0], ENDED, 8, event + 3, 0)
            call_address(args.release, event[0])
            event[0] = 0
