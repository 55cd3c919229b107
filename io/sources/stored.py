"""A tensor where another tool's file keeps it, read a few rows at a time."""

from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Self

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from spmd.errors import UserError
from spmd.kernels.formats import Bytes, Floats


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    kind: Kind  # GGUF's types include every other format's
    shape: tuple[int, ...]
    interleaved: int = 0  # head_dim, if each head's rows are stored as rope's adjacent pairs

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // values * size

    def split(self, pieces: int) -> list[Self]:
        """Cuts a stack of matrices, or one matrix, into equal runs of rows."""
        shape = (prod(self.shape[:-1]) // pieces, *self.shape[-1:])
        offsets = [self.offset + n * self.size // pieces for n in range(pieces)]
        return [replace(self, offset=offset, shape=shape) for offset in offsets]

    def read_bytes(self, rows: range) -> Bytes:
        """[rows, bytes], with a head's rows in two halves, as transformers has them."""
        wanted = np.array(rows)
        if size := self.interleaved:
            wanted = wanted // size * size + wanted % (size // 2) * 2 + wanted % size // (size // 2)
        first, row_bytes = int(wanted.min()), self.size // self.shape[0]
        count = (int(wanted.max()) + 1 - first) * row_bytes
        data = np.fromfile(self.path, np.uint8, count, offset=self.offset + first * row_bytes)
        if len(data) < count:
            raise UserError(f"{self.path} became shorter while it was being read")
        data = data.reshape(-1, row_bytes)
        return data[wanted - first] if self.interleaved else data

    def read(self, rows: range) -> Floats:
        values: Floats = gguf.quants.dequantize(self.read_bytes(rows), self.kind)
        return values.reshape(len(rows), *self.shape[1:])
