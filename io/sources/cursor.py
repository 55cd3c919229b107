"""Reading a binary header, where any count or length may be corrupt."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from spmd.errors import about
from spmd.io.sources.paths import SourceFile

MAX_HEADER_BYTES = 1 << 27
MAX_ITEMS = 1 << 21


class Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self.size, self.position = size, 0
        self._file = file

    def take(self, count: int) -> bytes:
        self.position += count
        if count < 0 or self.position > self.size:
            raise ValueError("it is cut short, or its header is damaged")
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims more than {MAX_HEADER_BYTES >> 20} MB")
        return self._file.read(count)

    def numbers(self, code: str, count: int) -> list[Any]:
        """Reads so many little-endian numbers of one `struct` type."""
        data = self.take(len(items(count)) * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]


def items(count: int) -> range:
    if not 0 <= count <= MAX_ITEMS:
        raise ValueError(f"its header has a count of {count}")
    return range(count)


@contextmanager
def opened(path: SourceFile, what: str) -> Iterator[Cursor]:
    with about(path, what), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        yield Cursor(file, size)
