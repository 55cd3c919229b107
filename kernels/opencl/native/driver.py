"""Each is one task of the call table."""

from spmd.kernels.opencl.native.abi import (
    ENDED,
    EVENT_WORDS,
    QUEUED,
    STARTED,
    CopyArgs,
    FinishArgs,
    LaunchArgs,
    TimesArgs,
)
from spmd.kernels.runtime.abi import BytePtr, LongPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_longs, call_address


@inline
def note(failure: LongPtr, status: int) -> None:
    if failure[0] == 0:
        failure[0] = status


@inline
def launch(x: LaunchArgs, first: int, last: int, scratch: BytePtr) -> None:
    if x.least <= x.rows[0] <= x.most:
        grid, down = as_longs(scratch), (x.rows[0] * x.times + x.plus) // x.per
        grid[0], grid[1] = x.across, (down + x.group_down - 1) // x.group_down * x.group_down
        grid[2], grid[3] = x.group_across, x.group_down
        status = call_address(x.function, x.queue, x.kernel, 2, 0, grid, grid + 2, 0, 0, x.event)
        note(x.failure, status)


@inline
def copy(x: CopyArgs, first: int, last: int, scratch: BytePtr) -> None:
    """It does not wait."""
    size = x.rows[0] * x.row_bytes
    note(x.failure, call_address(x.function, x.queue, x.buffer, 0, 0, size, x.host, 0, 0, x.event))


@inline
def finish(x: FinishArgs, first: int, last: int, scratch: BytePtr) -> None:
    note(x.failure, call_address(x.function, x.queue))


@inline
def read_times(x: TimesArgs, first: int, last: int, scratch: BytePtr) -> None:
    """Turns the events of a step that has ended into their times."""
    for n in range(x.commands):
        event = x.events + n * EVENT_WORDS
        event[1], event[2], event[3] = 0, 0, 0
        if event[0]:
            call_address(x.query, event[0], QUEUED, 8, event + 1, 0)
            call_address(x.query, event[0], STARTED, 8, event + 2, 0)
            call_address(x.query, event[0], ENDED, 8, event + 3, 0)
            call_address(x.release, event[0])
            event[0] = 0
