"""The `.job` file, which records the job that wrote the results. docs/batches.md specifies it."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import msgspec

from spmd.batch.requests_file import Id
from spmd.errors import UserError, reading
from spmd.io.output_file import check_replaceable, json_mark, writing_to

VERSION = 3


class Job(msgspec.Struct, kw_only=True):
    format: Literal["spmd-job"] = "spmd-job"
    version: int = VERSION
    input: str
    part: tuple[int, int]
    model: str
    settings: dict[str, Any]  # those that are not the defaults
    chat_template: str | None = None  # the text of --chat-template
    lines: list[tuple[Id, str]] | None = None  # each line's id and key, from version 3


class JobFile:
    def __init__(self, results: Path) -> None:
        self._results, self.path = results, Path(f"{results}.job")

    def check(self, job: Job, former_models: Collection[str] = ()) -> Job | None:
        """Returns the job behind the results, if any. It may differ from `job` only in its input.

        An empty field of `job` is not known yet.
        """
        if not (self._results.exists() and self._results.stat().st_size):
            self._check_replaceable()
            return None
        earlier = self._read()
        if earlier.version == 1 and job.settings.get("repetition_penalty") == 1:
            earlier.settings.setdefault("repetition_penalty", 1)  # it was the default then
        names = earlier.settings.keys() | job.settings.keys()
        changes = {
            "another --part": earlier.part != job.part,
            "another model": job.model and earlier.model not in (job.model, *former_models),
            "another --chat-template": job.model and earlier.chat_template != job.chat_template,
            **{
                f"another {n}": earlier.settings.get(n) != job.settings.get(n)
                for n in sorted(names)
            },
        }
        if differences := " and ".join(name for name, differs in changes.items() if differs):
            raise UserError(
                f"{self._results} was begun with {differences}; "
                "repeat that command, or give another --output"
            )
        return earlier

    def write(self, job: Job) -> None:
        self._check_replaceable()
        partial = self.path.with_name(f".{self.path.name}.partial")
        with writing_to(self.path):
            with partial.open("wb") as file:
                file.write(msgspec.json.encode(job) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)

    def _read(self) -> Job:
        if not self.path.is_file():
            raise UserError(
                f"{self._results} exists, and without {self.path.name} it cannot be resumed; "
                "give another --output"
            )
        with reading(self.path, "job file", msgspec.DecodeError):
            job = msgspec.json.decode(self.path.read_text("utf-8-sig"), type=Job)
        if not 1 <= job.version <= VERSION:
            raise UserError(f"{self.path} has format version {job.version}; upgrade spmd")
        return job

    def _check_replaceable(self) -> None:
        check_replaceable(self.path, json_mark("spmd-job"), "job file")
