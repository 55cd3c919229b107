"""The argument records of the calls to the driver."""

from typing import NamedTuple

from spmd.kernels.runtime.abi import BytePtr, LongPtr

# clGetEventProfilingInfo's names for when a command was queued, started and ended.
QUEUED, STARTED, ENDED = 0x1280, 0x1282, 0x1283
EVENT_WORDS = 4  # a handle, then those three times


class LaunchArgs(NamedTuple):
    """Launches a kernel on a grid of `size_x` by (rows * times + plus) // per work items."""

    rows: LongPtr
    min_rows: int  # nothing is launched for a step with rows outside this range
    max_rows: int
    times: int
    plus: int
    per: int
    size_x: int
    group_x: int
    group_y: int
    kernel: int
    function: int
    queue: int
    failure: LongPtr  # the driver's first error code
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


class QueueArgs(NamedTuple):
    function: int  # clFlush or clFinish
    queue: int
    failure: LongPtr


class TimesArgs(NamedTuple):
    events: LongPtr
    commands: int
    query: int
    release: int
