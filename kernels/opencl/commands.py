"""A step as a table of calls to the driver, and when the device really did each of them."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from spmd.kernels import ops
from spmd.kernels.calls import ALL_ROWS, PlannedCall
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.native import abi
from spmd.kernels.runtime.abi import Kernel, pointer, record
from spmd.kernels.runtime.pool import allocate

MAX_COMMANDS = 1 << 18
FIRST_FLUSH = 32
STATUS_NAMES = {code: name for name, code in vars(cl.status_code).items() if name.isupper()}
ALWAYS = np.ones(1, np.int64)
Count = NDArray[np.int64]  # its first item is read at each step


class Grid(NamedTuple):
    """The work items of a launch, which depend on the step's rows. See `abi.LaunchArgs`."""

    size_x: int
    group: tuple[int, int]
    is_grouped: bool = False  # whether `size_x` counts work-groups
    times: int = 1
    plus: int = 0
    per: int = 1
    min_rows: int = 1
    max_rows: int = ALL_ROWS


class Commands:
    def __init__(self, device: Device, times_kernels: bool) -> None:
        """Copies are always timed. Timing each kernel too slows a fast device."""
        self.calls: list[PlannedCall] = []
        self._device, self._times_kernels, self._kept = device, times_kernels, list[object]()
        self._events = allocate((MAX_COMMANDS, abi.EVENT_WORDS), np.int64)
        self._failure = np.zeros(1, np.int64)
        self._unawaited = 0  # launches in the table since its last wait

    def launch(
        self, op: ops.Op, kernel: cl.Kernel, rows: Count, grid: Grid, args: Sequence[Any]
    ) -> None:
        for n, value in enumerate(args):
            kind = {int: np.int32, bool: np.int32, float: np.float32}.get(type(value))
            kernel.set_arg(n, kind(value) if kind else value)
        group = self._device.fit_group(kernel, grid.group)
        groups = grid.size_x if grid.is_grouped else -(-grid.size_x // group[0])
        rows_to_y = grid.min_rows, grid.max_rows, grid.times, grid.plus, grid.per
        shape = *rows_to_y, groups * group[0], *group, kernel.int_ptr
        event = self._next_event if self._times_kernels else 0
        driver = *self._driver("clEnqueueNDRangeKernel"), event
        self._add(op, "launch", abi.LaunchArgs(pointer(rows), *shape, *driver), rows)
        self._kept += kernel, args
        # Some drivers start nothing until a flush, which is slow. So they come ever more rarely.
        self._unawaited += 1
        if self._unawaited >= FIRST_FLUSH and self._unawaited.bit_count() == 1:
            self._add(op, "call_on_queue", abi.QueueArgs(*self._driver("clFlush")), ALWAYS)

    def copy(
        self,
        op: ops.Op,
        direction: str,
        buffer: cl.Buffer,
        host: NDArray[Any],
        rows: Count,
        size: int,
    ) -> None:
        """Adds a copy of `size` bytes for each row. `direction` is "Read" or "Write"."""
        if size:
            operands = pointer(rows), size, buffer.int_ptr, pointer(host)
            driver = *self._driver(f"clEnqueue{direction}Buffer"), self._next_event
            self._add(op, "copy", abi.CopyArgs(*operands, *driver), rows)
            self._kept += buffer, host

    def wait(self, op: ops.Op, rows: Count = ALWAYS) -> None:
        self._add(op, "call_on_queue", abi.QueueArgs(*self._driver("clFinish")), rows)
        self._unawaited = 0

    def end(self, op: ops.Op) -> None:
        self.wait(op)
        functions = map(_function, ("clGetEventProfilingInfo", "clReleaseEvent"))
        args = abi.TimesArgs(pointer(self._events), len(self.calls), *functions)
        self._add(op, "read_times", args, ALWAYS)

    def release(self) -> None:
        """Lets go of the kernels and their buffers. No call may be made after this."""
        self._kept.clear()

    def check(self) -> None:
        """Raises a BackendError if the driver reported an error during the last step."""
        if code := int(self._failure[0]):
            raise self._device.failure(STATUS_NAMES.get(code, f"error {code}"))

    def to_device_time(self, clock: NDArray[np.int64]) -> None:
        """Moves each call's start from when it was queued to when the device got to it."""
        _, queued, started, ended = self._events[: len(self.calls)].T
        host, last = clock[:-1].copy(), clock[-1]
        clock[:-1] = host + (started - queued).clip(0)
        clock[1:] = np.maximum(clock[1:], host + (ended - queued).clip(0))
        np.minimum(np.maximum.accumulate(clock), last, out=clock)

    @property
    def _next_event(self) -> int:
        return int(pointer(self._events[len(self.calls)]))

    def _driver(self, function: str) -> tuple[int, int, Any]:
        return _function(function), self._device.queue.int_ptr, pointer(self._failure)

    def _add(self, op: ops.Op, name: str, args: Any, rows: Count) -> None:
        kernel = Kernel(f"spmd.kernels.opencl.native.driver:{name}")
        self.calls.append(PlannedCall(op, kernel, record(args), pointer(rows), ALL_ROWS, 1))


@cache
def _function(name: str) -> int:
    """Returns a driver function's address, from the same ICD loader that pyopencl uses."""
    return ctypes.cast(ctypes.CDLL(cl._cl.__file__)[name], ctypes.c_void_p).value or 0
