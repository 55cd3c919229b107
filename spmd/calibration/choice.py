"""The calibration that the flags ask for. A warm start needs only its key."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spmd.errors import UserError, reading

if TYPE_CHECKING:
    from spmd.io.rounding import Rounding
    from spmd.io.sources.source import Source


class Calibration(NamedTuple):
    path: Path
    is_text: bool  # or else llama.cpp's importance matrix
    digest: str

    @property
    def key(self) -> object:
        return self.is_text, self.digest

    def open(self, source: "Source") -> "Rounding":
        from spmd.calibration.imatrix import ImatrixRounding
        from spmd.calibration.text import TextRounding

        if self.is_text:
            return TextRounding(source, self.path)
        return ImatrixRounding(source, self.path, self.digest)


def choose_calibration(text: Path | None, imatrix: Path | None) -> Calibration | None:
    if text and imatrix:
        raise UserError("give --calibrate or --imatrix, not both")
    if not (path := text or imatrix):
        return None
    path = path.expanduser()
    with reading(path, "text file" if text else "importance matrix"):
        if path.exists() and not path.is_file():
            raise ValueError("it must be a regular file")
        with path.open("rb") as file:
            return Calibration(path, bool(text), hashlib.file_digest(file, "sha256").hexdigest())
