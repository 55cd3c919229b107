"""The argument records of the calls to the driver."""

from typing import NamedTuple

from spmd.kernels.runtime.abi import BytePtr, LongPtr

# clGetEventProfilingInfo's names for when a command was queued, started and ended.
QUEUED, STARTED, ENDED = 0x1280, 0x1282, 0x1283
EVENT_WORDS = 4  # a handle, then those three times


class LaunchArgs(NamedTuple):
    """A kernel's grid is fixed across. Down, it has (rows * times + plus) // per."""

    rows: LongPtr
    least: int  # for other counts of rows, nothing is launched
    most: int
    times: int
    plus: int
    per: int
    across: int
    group_across: int
    group_down: int
    kernel: int
    function: int
    queue: int
    failure: LongPtr  # the driver's first complaint
    event: int  # where to put it, or null


class CopyArgs(NamedTuple):
    rows: LongPtr
    row_bytes: int
    buffer: int
    host: BytePtr
    function: int  # that reads or writes
    queue: int
    failure: LongPtr
    event: int


class FinishArgs(NamedTuple):
    function: int
    queue: int
    failure: LongPtr


class TimesArgs(NamedTuple):
    events: LongPtr
    commands: int
    query: int
    release: int
