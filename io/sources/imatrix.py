"""The files that llama-imatrix writes: GGUF, or its older .dat."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from spmd.errors import UserError, reading
from spmd.io.sources.gguf_header import read_gguf
from spmd.kernels.formats import Floats

SUMS, COUNTS = ".in_sum2", ".counts"
ROWS_IN_A_CALL = 512  # the older format counts calls, and does not say how long they were


class Entry(NamedTuple):
    sums: Floats  # of the squares of each column's input, expert after expert
    counts: Floats  # of the rows, for each expert or for all


def read_imatrix(path: Path) -> dict[str, Entry]:
    """Returns the entries by the GGUF names of their matrices."""
    with reading(path, "importance matrix"):
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        entries = _read_gguf(path) if is_gguf else _read_legacy(path)
        for name, entry in entries.items():
            if not all((np.isfinite(each) & (each >= 0)).all() for each in entry):
                raise ValueError(f"{name!r:.80} has values that are negative or not finite")
    return entries


def _read_gguf(path: Path) -> dict[str, Entry]:
    _, stored = read_gguf([path])
    names = [each.removesuffix(SUMS) for each in stored if each.endswith(SUMS)]
    if not names or any(each + COUNTS not in stored for each in names):
        raise UserError(f"{path} is a GGUF file, but not one that llama-imatrix wrote")
    return {
        name: Entry(*(stored[name + end].read_all().ravel() for end in (SUMS, COUNTS)))
        for name in names
    }


def _read_legacy(path: Path) -> dict[str, Entry]:
    """A count of entries, and for each its name, its calls, and its mean squares times those."""
    entries, size = {}, path.stat().st_size

    def take(count: int) -> bytes:
        if not 0 <= count <= size - file.tell():
            raise ValueError("it is cut short, or in another format")
        return bytes(file.read(count))

    def number() -> int:
        return int.from_bytes(take(4), "little", signed=True)

    with path.open("rb") as file:
        for _ in range(number()):
            name, calls = take(number()).decode(), max(number(), 1)
            sums = np.frombuffer(take(4 * number()), "<f4") * np.float32(ROWS_IN_A_CALL)
            entries[name] = Entry(sums, np.array([calls * ROWS_IN_A_CALL], np.float32))
    return entries
