"""A file that is read through one descriptor, and that notices being changed in place."""

import os
import stat
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from spmd.errors import UserError

CLOCK_TICK_NS = 20_000_000  # two writes this close together may get the same time
COARSE_TICK_NS = 2_000_000_000  # the same, on a file system that keeps whole seconds


class FileChangedError(UserError):
    """The weights that are in use can no longer be trusted, so the job cannot go on."""


class Version(NamedTuple):
    """What changes when a file is written to."""

    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self) -> bool:
        """Whether it is old enough that any later write will give the file other times."""
        tick = CLOCK_TICK_NS if self.ctime_ns % 10**9 else COARSE_TICK_NS
        return abs(time.time_ns() - self.ctime_ns) > tick


class OpenFile:
    """Renaming or deleting the file, or renaming another over it, does not affect it."""

    def __init__(self, path: Path, has_writers: bool = False) -> None:
        """With `has_writers`, other processes may rightly write to parts that are not in use."""
        self.path, self._has_writers = path, has_writers
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        status = os.fstat(self.descriptor)
        self.is_regular = stat.S_ISREG(status.st_mode)
        self.identity, self.version = (status.st_dev, status.st_ino), Version.of(status)
        self._links = self._find_links(status)
        self.is_intact: Callable[[], bool] = lambda: True  # reads the bytes in use again
        self.problem: str | None = None

    def check(self) -> None:
        """Raises FileChangedError if what was read may be wrong. It usually costs one fstat."""
        try:
            status = os.fstat(self.descriptor)
        except OSError:  # deleted from another NFS host; the pages in memory are still right
            status = None
        if status and Version.of(status) != self.version and not self._is_harmless(status):
            self.problem = "was overwritten or cut"
        if self.problem:
            raise FileChangedError(
                f"{self.path} {self.problem} while in use; start again, "
                "and replace a model only by renaming a new file over it"
            )

    def _is_harmless(self, status: os.stat_result) -> bool:
        version, links = Version.of(status), self._find_links(status)
        is_written = version.mtime_ns != self.version.mtime_ns
        if self.problem or version.size != self.version.size:
            return False
        if is_written and not self._has_writers:
            return False
        is_moved = links != self._links and not is_written
        self.version, self._links = version, links
        # What remains is a chmod, or a copy in place that has put the old mtime back.
        return is_moved or self.is_intact()

    def _find_links(self, status: os.stat_result) -> tuple[int, str]:
        """Returns how many names the file has, and the present form of the one that was opened."""
        return status.st_nlink, os.path.realpath(f"/proc/self/fd/{self.descriptor}")
