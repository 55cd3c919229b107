"""Telling a slow step from one that has stopped, by what the rank gets done meanwhile."""

import resource
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from spmd.kernels.backend import Executable

MAX_DEVICE_SECONDS = 600  # for one wait for a GPU, which shows nothing until it is done
BUSY_NS = 1_000_000  # a thread that waits runs far less than this between its naps
BEAT_BYTES = 256  # more than the beats of one peer take on the wire between two checks


class _Counters(NamedTuple):
    """The first is the process's, and the others are those of the thread that runs the step."""

    page_reads: int = 0
    cpu_ns: int = 0
    naps: int = 0
    bytes_read: int = 0


class Progress:
    """`with progress:` goes around a step, or a wait for one. The watchdog's thread reads it."""

    def __init__(self, ranks: int) -> None:
        self.is_stepping = False
        # Between the last two checks: whether data came in, and whether any op began or ended.
        self.is_receiving = self.has_advanced = False
        self._executables: list[Executable] = []
        self._is_on_device, self._idle_bytes = False, BEAT_BYTES * ranks
        self._steps, self._thread_id, self._cpu_clock = 0, 0, 0
        self._position, self._moved_at = (0, 0), 0.0
        self._counters = _Counters()

    def watch(self, executables: list[Executable], is_on_device: bool) -> None:
        self._executables, self._is_on_device = executables, is_on_device

    def __enter__(self) -> None:
        self._thread_id = threading.get_native_id()
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self.is_stepping = True

    def __exit__(self, *_: object) -> None:
        self._steps, self.is_stepping = self._steps + 1, False

    def has_moved(self) -> bool:
        """Whether this rank has got anything done since the last call."""
        if not self._thread_id:
            return False
        earlier, self._counters = self._counters, _read_counters(self._thread_id, self._cpu_clock)
        more = _Counters(*(now - then for now, then in zip(self._counters, earlier, strict=True)))
        began, is_computing = max(map(_latest_call, self._executables), default=(0, False))
        position = self._steps, began
        self.has_advanced, self._position = position != self._position, position
        is_active = self.is_stepping or self.has_advanced
        self.is_receiving = is_active and more.bytes_read > self._idle_bytes
        if self.has_advanced:
            self._moved_at = time.monotonic()
            return True
        if not self.is_stepping:
            return False
        # One op can outlast the timeout: on a small board, a cold disk or a slow link.
        if more.page_reads or self.is_receiving:
            return True
        if is_computing and self._is_on_device:
            return time.monotonic() < self._moved_at + MAX_DEVICE_SECONDS
        return is_computing and more.cpu_ns > BUSY_NS * (more.naps + 1)


def _latest_call(executable: Executable) -> tuple[int, bool]:
    """When the latest call of a step began, and whether it is arithmetic that is under way."""
    timeline = executable.timeline
    clock = timeline.clock.copy()
    index = len(clock) - 1 - int(clock[::-1].argmax())
    return int(clock[index]), index < len(timeline.is_sync) and not timeline.is_sync[index]


def _read_counters(thread_id: int, cpu_clock: int) -> _Counters:
    def number(file: str, after: str) -> int:
        with suppress(OSError, IndexError):  # a kernel may be built without some of them
            text = Path(f"/proc/self/task/{thread_id}/{file}").read_text()
            return int(text.split(after, 1)[1].split()[0])
        return 0

    usage, cpu_ns = resource.getrusage(resource.RUSAGE_SELF), 0
    with suppress(OSError):
        cpu_ns = time.clock_gettime_ns(cpu_clock)
    naps = number("status", "\nvoluntary_ctxt_switches:")
    return _Counters(usage.ru_majflt + usage.ru_inblock, cpu_ns, naps, number("io", "rchar:"))
