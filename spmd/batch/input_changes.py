"""Brings the results of an earlier run in line with an input that has changed since."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
import xxhash

from spmd.batch.job_file import Job, JobFile
from spmd.batch.requests_file import Id, RequestsFile
from spmd.batch.results_file import Written, decode_result
from spmd.errors import UserError
from spmd.io.output_file import check_replaceable, writing_to

RESULT_MARK = rb'\A\{\s*"id"\s*:'


def replaced_path(results: Path) -> Path:
    """Returns where the answers to lines that have changed are kept."""
    return Path(f"{results}.replaced")


class InputChanges:
    def __init__(self, results: Path, earlier: Job, requests: RequestsFile) -> None:
        """Refuses an input that is not the earlier one, mended. It changes nothing yet."""
        self._path, self._earlier, self._requests = results, earlier, requests
        self._ids = {key: id for id, key in requests.keys.items()}
        self._keys = dict(earlier.lines) if earlier.lines is not None else self._keys_by_digest()
        is_unrelated = self._ids.keys().isdisjoint(self._keys.values())
        if is_unrelated and any(each and each.error is None for _, each in self._results()):
            raise UserError(
                f"{results} was begun with another input, which shares no line with this; "
                "repeat that command, or give another --output"
            )

    def apply(self, job: Job) -> Job:
        """Updates the results and the job file, and returns the job as it is recorded.

        The two must change together. So the new results wait under a name that comes from the new
        job, and if a kill follows the writing of that job, the next run moves them into place.
        """
        every_id = self._requests.line_numbers
        gone = [(i, k) for i, k in self._keys.items() if i not in every_id and k not in self._ids]
        job = msgspec.structs.replace(job, lines=[*self._requests.keys.items(), *gone])
        with writing_to(self._path):
            self._move_in(self._earlier)
            if job != self._earlier:
                self._waiting(job).unlink(missing_ok=True)
                if any(each and self._new_id(each) != each.line_id for _, each in self._results()):
                    self._rewrite(self._waiting(job))
                JobFile(self._path).write(job)
                self._move_in(job)
        return job

    def _keys_by_digest(self) -> dict[Id, str]:
        """A job before version 3 has only a hash of all lines, which shows only appended ones."""
        if (keys := self._requests.keys_up_to(self._earlier.input)) is None:
            raise UserError(
                f"{self._path} was begun with another input, by an older spmd; run the job once "
                "with that input before you change its lines, or give another --output"
            )
        return keys

    def _new_id(self, result: Written) -> Id | None:
        """Returns the id that a result is to have, or None if it is out of date."""
        id, is_answer = result.line_id, result.error is None
        if (new_id := self._ids.get(self._keys.get(id, ""))) is not None:
            return new_id  # a default id changes when a line before it comes or goes
        return id if is_answer and id not in self._requests.line_numbers else None

    def _rewrite(self, target: Path) -> None:
        with target.open("wb") as file:
            shutil.copymode(self._path, target)
            replaced = []
            for line, result in self._results():
                if not result or (id := self._new_id(result)) == result.line_id:
                    file.write(line)
                elif id is not None:
                    fields = msgspec.json.decode(str(line, "utf-8-sig"))
                    fields["id" if result.custom_id is None else "custom_id"] = id
                    file.write(msgspec.json.encode(fields) + b"\n")
                elif result.error is None:
                    replaced.append(str(line, "utf-8-sig").strip().encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        if replaced:
            check_replaceable(path := replaced_path(self._path), RESULT_MARK, "file of results")
            with path.open("ab") as file:
                file.writelines(replaced)
                file.flush()
                os.fsync(file.fileno())

    def _results(self) -> Iterator[tuple[bytes, Written | None]]:
        """Yields each line, with None if it is not a result; `ResultsFile` deals with those."""
        with self._path.open("rb") as file:
            for line in file:
                try:
                    yield line, decode_result(line)
                except (msgspec.DecodeError, UnicodeError):
                    yield line, None

    def _waiting(self, job: Job) -> Path:
        return Path(f"{self._path.resolve()}.{xxhash.xxh3_64_hexdigest(msgspec.json.encode(job))}")

    def _move_in(self, job: Job) -> None:
        if (waiting := self._waiting(job)).exists():
            waiting.replace(self._path.resolve())
