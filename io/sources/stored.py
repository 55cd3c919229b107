"""A tensor where another tool's file keeps it, read a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from spmd.errors import UserError
from spmd.io.sources.paths import SourceFile
from spmd.kernels.formats import Bytes, Floats
from spmd.models.selections import Indexes

FLOAT_KINDS = Kind.F32, Kind.F16, Kind.BF16


@dataclass(frozen=True)
class Stored:
    """Its rows run along its last dimension, and are counted through all the others."""

    path: SourceFile
    offset: int
    kind: Kind  # GGUF's types include every other format's
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // values * size

    @property
    def type_name(self) -> str:
        return self.kind.name

    @property
    def bits(self) -> float:
        """For each value."""
        values, size = gguf.GGML_QUANT_SIZES[self.kind]
        return 8 * size / values

    @property
    def is_quantized(self) -> bool:
        return self.kind not in FLOAT_KINDS

    @property
    def row_count(self) -> int:
        return prod(self.shape[:-1])

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        """Files differ in which dimensions of 1 they keep."""
        return [n for n in self.shape if n != 1] == [n for n in shape if n != 1]

    def read_bytes(self, rows: Indexes) -> Bytes:
        """[rows, bytes]. Each run of neighbouring rows is one read."""
        ascending, places = np.unique(rows, return_inverse=True)
        data = np.empty((len(ascending), self.size // self.row_count), np.uint8)
        cuts = np.flatnonzero(np.diff(ascending) > 1) + 1
        with self.path.open("rb") as file:
            for first, run in zip(ascending[[0, *cuts]], np.split(data, cuts), strict=True):
                file.seek(self.offset + int(first) * data.shape[1])
                if file.readinto(run.data) < run.size:
                    raise UserError(f"{self.path} became shorter while it was being read")
        return data if np.array_equal(ascending, rows) else data[places]

    def read(self, rows: Indexes) -> Floats:
        return self.decode(self.read_bytes(rows))

    def decode(self, data: Bytes) -> Floats:
        values: Floats = gguf.quants.dequantize(data, self.kind)
        return values.reshape(len(data), -1)

    def read_all(self) -> Floats:
        return self.read(np.arange(self.row_count)).reshape(self.shape)


@dataclass(frozen=True)
class Raw(Stored):
    """A safetensors type that has no values by itself. Its `kind` gives only its size."""

    dtype: str

    @property
    def type_name(self) -> str:
        return self.dtype


@dataclass(frozen=True, eq=False)
class Selected:
    """One of our matrices or vectors, within a stored tensor."""

    stored: Stored
    rows: Indexes
    is_vector: bool
    first_row: int = 0  # from which `rows` count, in a stack of experts
    columns: Indexes | None = None  # if they are stored in another order
    convert: Callable[[Floats], Floats] | None = None
    heads: Indexes | None = None  # [heads, columns]: if each head is transposed, its stored rows
    update: "Selected | None" = None  # a LoRA adapter's, which is added
    magnitudes: "Selected | None" = None  # DoRA's, to which each row is then scaled

    def stored_rows(self, rows: range) -> Indexes:
        return self.first_row + self.rows[rows.start : rows.stop]

    def take(self, rows: Indexes) -> "Selected":
        """Some of its rows, in any order."""
        update, magnitudes = (each and each.take(rows) for each in (self.update, self.magnitudes))
        return replace(self, rows=self.rows[rows], update=update, magnitudes=magnitudes)

    def read(self, rows: range) -> Floats:
        if self.is_vector:
            values = self.stored.read_all().ravel()[self.stored_rows(rows)]
        elif self.heads is not None:
            heads, places = np.divmod(self.stored_rows(rows), self.stored.shape[-1])
            blocks = (
                self.stored.read(self.heads[n]).T[places[heads == n]] for n in np.unique(heads)
            )
            values = np.vstack(list(blocks))
        else:
            values = self.stored.read(self.stored_rows(rows))
        if self.columns is not None:
            values = values.take(self.columns, axis=1)
        with np.errstate(all="ignore"):  # repacking refuses what is not finite
            values = self.convert(values) if self.convert else values
            if self.update:
                values = values + self.update.read(rows)
            if self.magnitudes:
                values *= (self.magnitudes.read(rows) / np.linalg.norm(values, axis=1))[:, None]
        return values
