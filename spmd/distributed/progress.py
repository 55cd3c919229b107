"""Tells a rank that is slow from one that has stalled, by what it gets done between two checks."""

import resource
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spmd.distributed.mpi import Wait, blocking
from spmd.kernels.backend import Executable

MAX_DEVICE_SECONDS = 600  # for one wait for a GPU, which shows nothing until it is done
BUSY_NS = 1_000_000  # a thread that only polls runs far less than this between two sleeps
HEARTBEAT_BYTES = 256  # more than one peer's heartbeats take on the wire between two checks


class _Counters(NamedTuple):
    """`page_reads` counts for the whole process, and the others for one thread."""

    page_reads: int = 0
    cpu_ns: int = 0
    sleeps: int = 0
    bytes_read: int = 0

    def since(self, earlier: "_Counters") -> "_Counters":
        return _Counters(*(now - then for now, then in zip(self, earlier, strict=True)))


class Progress:
    """`with progress:` goes around a step, or a wait for one. The watchdog's thread reads it."""

    def __init__(self, ranks: int) -> None:
        self.is_stepping = False
        # Between the last two checks: whether data came in, and whether any op began or ended.
        self.is_receiving = self.has_advanced = False
        self._executables: list[Executable] = []
        self._is_on_device, self._idle_bytes = False, HEARTBEAT_BYTES * ranks
        self._steps, self._thread_id, self._cpu_clock = 0, 0, 0
        self._position, self._moved_at = (0, 0), 0.0
        self._counters = self._wait_counters = _Counters()
        self._wait: Wait | None = None

    def watch(self, executables: list[Executable], is_on_device: bool) -> None:
        self._executables, self._is_on_device = executables, is_on_device

    def __enter__(self) -> None:
        self._thread_id = threading.get_native_id()
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self.is_stepping = True

    def __exit__(self, *_: object) -> None:
        self._steps, self.is_stepping = self._steps + 1, False

    def has_moved(self) -> bool:
        """Returns whether this rank has made progress on a step since the last call."""
        if not self._thread_id:
            return False
        earlier, self._counters = self._counters, _read_counters(self._thread_id, self._cpu_clock)
        change = self._counters.since(earlier)
        began, is_computing = max(map(_latest_call, self._executables), default=(0, False))
        position = self._steps, began
        self.has_advanced, self._position = position != self._position, position
        is_active = self.is_stepping or self.has_advanced
        self.is_receiving = is_active and change.bytes_read > self._idle_bytes
        if self.has_advanced:
            self._moved_at = time.monotonic()
            return True
        if not self.is_stepping:
            return False
        # One op can outlast the timeout: on a small board, a cold disk or a slow link.
        if change.page_reads or self.is_receiving:
            return True
        if is_computing and self._is_on_device:
            return time.monotonic() < self._moved_at + MAX_DEVICE_SECONDS
        return is_computing and change.cpu_ns > BUSY_NS * (change.sleeps + 1)

    def is_blocked(self) -> bool:
        """Returns whether this rank has been in one wait since the last call, and got no data.

        This is the check for a rank that is outside a step, as while the model loads.
        """
        earlier_wait, earlier = self._wait, self._wait_counters
        self._wait, self.is_receiving = blocking.current, False
        if not self._wait:
            return False
        self._wait_counters = _read_counters(self._wait.thread_id)
        if self._wait != earlier_wait:
            return False
        change = self._wait_counters.since(earlier)
        self.is_receiving = change.bytes_read > self._idle_bytes
        return not (self.is_receiving or change.page_reads)


def _latest_call(executable: Executable) -> tuple[int, bool]:
    """Returns when a step's latest call began, and whether that call is still computing."""
    timeline = executable.timeline
    clock = timeline.clock.copy()
    index = len(clock) - 1 - int(clock[::-1].argmax())
    return int(clock[index]), index < len(timeline.is_sync) and not timeline.is_sync[index]


def _read_counters(thread_id: int, cpu_clock: int | None = None) -> _Counters:
    def number(file: str, after: str) -> int:
        with suppress(OSError, IndexError):  # a kernel may be built without some of them
            text = Path(f"/proc/self/task/{thread_id}/{file}").read_text()
            return int(text.split(after, 1)[1].split()[0])
        return 0

    usage, cpu_ns = resource.getrusage(resource.RUSAGE_SELF), 0
    if cpu_clock is not None:
        with suppress(OSError):
            cpu_ns = time.clock_gettime_ns(cpu_clock)
    sleeps = number("status", "\nvoluntary_ctxt_switches:")
    return _Counters(usage.ru_majflt + usage.ru_inblock, cpu_ns, sleeps, number("io", "rchar:"))
