"""Writing results so that a killed job can go on. docs/batches.md specifies the files."""

import fcntl
import os
import time
from pathlib import Path
from typing import Any, Literal

import msgspec

from spmd.batch.requests_file import Id
from spmd.io.errors import UserError, reading

VERSION = 1
SYNC_SECONDS = 1.0


class Job(msgspec.Struct, kw_only=True):
    """What the results are of. It is kept beside them."""

    format: Literal["spmd-job"] = "spmd-job"
    version: int = VERSION
    input: str
    part: tuple[int, int]
    model: str
    settings: dict[str, Any]  # those that are not the defaults


class _Written(msgspec.Struct):
    id: Id
    error: str | None = None


class ResultsFile:
    def __init__(self, path: Path) -> None:
        """Locks it, and changes nothing in it yet."""
        self.path, self._job_path = path, path.with_name(path.name + ".job")
        self.done, self.errors, self._synced = set[Id](), 0, time.monotonic()
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a plain file, which a job needs to go on from")
        try:
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is writing {path}; give each its own --output") from None
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None

    def check(self, job: Job) -> None:
        """Refuses results of another job. An empty field of `job` is not known yet."""
        if not self.path.stat().st_size:
            return
        if not self._job_path.exists():
            raise UserError(
                f"{self.path} exists, and without {self._job_path.name} it cannot be resumed; "
                "give another --output"
            )
        with reading(self._job_path, "job file", msgspec.DecodeError):
            earlier = msgspec.json.decode(self._job_path.read_text("utf-8-sig"), type=Job)
        if earlier.version != VERSION:
            raise UserError(f"{self._job_path} has format version {earlier.version}; upgrade spmd")
        names = earlier.settings.keys() | job.settings.keys()
        changes = {
            "another input": earlier.input != job.input,
            "another --part": earlier.part != job.part,
            "another model": job.model and earlier.model != job.model,
            **{
                f"another {n}": earlier.settings.get(n) != job.settings.get(n)
                for n in sorted(names)
            },
        }
        if differences := " and ".join(name for name, differs in changes.items() if differs):
            raise UserError(
                f"{self.path} was begun with {differences}; "
                "repeat that command, or give another --output"
            )

    def begin(self, job: Job) -> None:
        """Finds what is done already, and drops a last line that a kill has cut short."""
        self.check(job)
        if not self.path.stat().st_size:
            with self._job_path.open("wb") as file:
                file.write(msgspec.json.encode(job) + b"\n")
                file.flush()
                os.fsync(file.fileno())
        self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            try:
                text = str(line, "utf-8-sig")
                if text.strip():
                    self._count(msgspec.json.decode(text, type=_Written))
            except (msgspec.DecodeError, UnicodeError):
                if line.endswith(b"\n"):
                    raise UserError(f"{self.path}: line {number} is damaged; delete it") from None
                self._file.truncate(self._file.tell() - len(line))
                return
            if not line.endswith(b"\n"):
                self._file.write(b"\n")

    def write(self, result: dict[str, Any]) -> None:
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self._count(_Written(result["id"], result.get("error")))
        if time.monotonic() > self._synced + SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _count(self, written: _Written) -> None:
        self.done.add(written.id)
        self.errors += written.error is not None
