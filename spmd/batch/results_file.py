"""Writing results so that none is lost if the job is killed, or the file is changed under it."""

import fcntl
import os
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from spmd.batch.job_file import Job, JobFile
from spmd.batch.requests_file import Id
from spmd.errors import UserError
from spmd.io.output_file import writing_to
from spmd.kernels.runtime.caching import locked

SYNC_SECONDS = 1.0
SETTLE_SECONDS = 0.2  # another program has finished saving if the file is still for this long
MAX_SETTLE_WAITS = 5
RESULT_START = b'{"id":'


class Written(msgspec.Struct):
    id: Id
    custom_id: Id | None = None
    error: str | dict[str, Any] | None = None

    @property
    def line_id(self) -> Id:
        return self.id if self.custom_id is None else self.custom_id


def decode_result(line: bytes) -> Written:
    return msgspec.json.decode(str(line, "utf-8-sig"), type=Written)


class ResultsFile:
    """Appends results to the output file, and to an unlinked backup that nothing else can change.

    If the output is replaced, truncated or removed, the missing results are restored from the
    backup. Edits are kept.
    """

    def __init__(self, path: Path) -> None:
        """Opens and locks the file, and changes nothing in it yet."""
        self.path = path
        self.done, self.failed = set[Id](), set[Id]()  # the ids in the file, and those of errors
        self._synced, self._size = time.monotonic(), 0
        self._damaged_line: int | None = None
        self._mutex = threading.RLock()  # the shutdown hook saves from another thread
        self._lock_file: ExitStack | None = None  # only where the file cannot be locked
        with writing_to(path):
            self._file = self._open_locked()
            self._backup = tempfile.TemporaryFile(dir=path.resolve().parent)  # noqa: SIM115

    def begin(self, job: Job) -> None:
        """Finds what is done already, and drops a last line that a kill has cut short."""
        self._job = job
        with writing_to(self.path):
            self._reopen()  # it may have been edited while the model loaded
            if not os.fstat(self._file.fileno()).st_size:
                JobFile(self.path).write(job)
            self._scan(backs_up=True)
        self.check_undamaged()

    def write(self, result: dict[str, Any]) -> None:
        line = msgspec.json.encode(result) + b"\n"
        with self._mutex, writing_to(self.path):
            self._backup.write(line)
            if self._is_unchanged():
                self._append(line, msgspec.convert(result, Written))
                self._file.flush()
            else:
                self._wait_for_other_writer()
                self._restore()
            if time.monotonic() > self._synced + SYNC_SECONDS:
                self._sync()

    def save(self) -> None:
        """Reads the file back and completes it, so that `done` is what it holds on disk."""
        with self._mutex, writing_to(self.path):
            self._sync()  # first, since a job that is being killed may get no further
            if not self._is_unchanged():
                self._wait_for_other_writer()
            self._restore()
            self._sync()

    def check_undamaged(self) -> None:
        if self._damaged_line:
            raise UserError(f"{self.path}: line {self._damaged_line} is damaged; delete it")

    def close(self) -> None:
        with self._mutex:
            self._file.close()
            self._backup.close()
            if self._lock_file:
                self._lock_file.close()

    def _open_locked(self) -> BinaryIO:
        if self.path.exists() and not self.path.is_file():
            raise UserError(f"{self.path} is not a plain file, which a job needs to go on from")
        file: BinaryIO = self.path.open("a+b")
        try:
            self._lock(file)
        except BlockingIOError:
            file.close()
            raise UserError(
                f"another job is writing {self.path}; give each its own --output"
            ) from None
        return file

    def _lock(self, file: BinaryIO) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # this file system has no locks
            if not self._lock_file:
                stack = ExitStack()
                stack.enter_context(locked(self.path.resolve(), wait=False))
                self._lock_file = stack

    def _is_unchanged(self) -> bool:
        return self._is_at_path() and os.fstat(self._file.fileno()).st_size == self._size

    def _is_at_path(self) -> bool:
        """Returns whether the path still names the file that we have open."""
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))
        except OSError:  # it is gone, or on NFS its handle is stale
            return False

    def _wait_for_other_writer(self) -> None:
        """Waits until the file stops changing, as an editor may empty it before writing it."""

        def changed_at() -> int | None:
            return self.path.stat().st_ctime_ns if self.path.exists() else None

        for _ in range(MAX_SETTLE_WAITS):
            before = changed_at()
            time.sleep(SETTLE_SECONDS)
            if changed_at() == before:
                return

    def _reopen(self) -> None:
        if not self._is_at_path():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            earlier, self._file = self._file, self._open_locked()
            earlier.close()

    def _restore(self) -> None:
        """Appends the backup's results that the file lacks."""
        self._reopen()
        if not (job_file := JobFile(self.path)).path.exists():
            job_file.write(self._job)
        self._scan(backs_up=False)
        self._backup.seek(0)
        for line in self._backup:
            if (written := decode_result(line)).line_id not in self.done:
                self._append(line, written)
        self._file.flush()

    def _scan(self, backs_up: bool) -> None:
        """Counts the results in the file, and leaves it ending in a whole line."""
        self.done, self.failed, self._damaged_line, self._size = set(), set(), None, 0
        self._file.seek(0, os.SEEK_END)  # drops what is buffered, which may be out of date
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, start=1):
            try:
                if str(line, "utf-8-sig").strip():
                    self._count(decode_result(line))
                    if backs_up:
                        self._backup.write(line.removesuffix(b"\n") + b"\n")
            except (msgspec.DecodeError, UnicodeError):
                if _is_cut_short(line):
                    self._file.truncate(self._size)
                    return
                self._damaged_line = self._damaged_line or number
            self._size += len(line)
        # A file that is about to be refused stays as it is.
        if not line.endswith(b"\n") and not (backs_up and self._damaged_line):
            self._size += self._file.write(b"\n")
            self._file.flush()

    def _append(self, line: bytes, written: Written) -> None:
        self._size += self._file.write(line)
        self._count(written)

    def _count(self, written: Written) -> None:
        self.done.add(written.line_id)
        if written.error is not None:
            self.failed.add(written.line_id)

    def _sync(self) -> None:
        if self._is_at_path():
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()


def _is_cut_short(line: bytes) -> bool:
    """Returns whether it is the start of a result. A power cut may leave zeros after that."""
    start = line.rstrip(b"\0")[: len(RESULT_START)]
    return not line.endswith(b"\n") and RESULT_START.startswith(start)
