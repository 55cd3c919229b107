"""Weight formats, and the tile layout that files store and kernels read.

A tile is 16 rows by 32 columns with one row in each vector lane, so a kernel never sums across
lanes and a row's result does not depend on its neighbours.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

LANES = 16  # rows in a tile
BLOCK = 32  # columns in a tile
QUADS = BLOCK // 4  # integer dot products take four columns at a time


class Codes(NamedTuple):
    """A quantised matrix before tiling: weight = scale * (code - zero)."""

    codes: Bytes  # [rows, columns]
    scales: NDArray[np.float16]  # [rows, columns / 32]


@dataclass(frozen=True)
class FloatFormat:
    """Plain floating-point weights, column by column within a tile."""

    name: str
    dtype: np.dtype[Any]  # NumPy has no bf16, so that is kept as its bits

    @property
    def tile_bytes(self) -> int:
        return LANES * BLOCK * self.dtype.itemsize

    def pack(self, weights: Floats) -> Bytes:
        """[rows, columns] as [strips, bytes of that strip's tiles]."""
        values: NDArray[Any] = weights
        if self.dtype.kind == "u":
            bits = weights.view(np.uint32)
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
        strips = values.astype(self.dtype).reshape(-1, LANES, weights.shape[1])
        return (
            np.ascontiguousarray(strips.transpose(0, 2, 1)).view(np.uint8).reshape(len(strips), -1)
        )

    def decode(self, strips: Bytes) -> Floats:
        stored = strips.view(self.dtype).reshape(len(strips), -1, LANES).transpose(0, 2, 1)
        if self.dtype.kind == "u":
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32).reshape(len(strips) * LANES, -1)


@dataclass(frozen=True)
class IntegerFormat:
    """Unsigned codes with a scale for each row of a tile."""

    name: str
    bits: int

    @property
    def zero(self) -> int:
        """The code of a weight of zero."""
        return 1 << (self.bits - 1)

    @cached_property
    def tile(self) -> np.dtype[np.void]:
        return np.dtype([("scales", "<f2", LANES), ("codes", "u1", (self.bits, LANES, 4))])

    @property
    def tile_bytes(self) -> int:
        return self.tile.itemsize

    def pack(self, matrix: Codes) -> Bytes:
        """[rows, columns] as [strips, bytes of that strip's tiles]."""
        rows, blocks = matrix.scales.shape
        tiles = np.empty((rows // LANES, blocks), self.tile)
        tiles["scales"] = matrix.scales.reshape(-1, LANES, blocks).transpose(0, 2, 1)
        # Four codes move as one word. Vector v holds quads v, v + bits, ... from the low bits up.
        words = matrix.codes.view("<u4").reshape(-1, LANES, blocks, QUADS // self.bits, self.bits)
        packed = sum(words[..., n, :] << (n * self.bits) for n in range(QUADS // self.bits))
        tiles["codes"].view("<u4")[..., 0] = np.transpose(packed, (0, 2, 3, 1))
        return tiles.view(np.uint8)

    def decode(self, strips: Bytes) -> Floats:
        tiles = strips.view(self.tile)
        fields = [tiles["codes"] >> shift for shift in range(0, 8, self.bits)]
        codes = np.concatenate(fields, axis=2) & (2**self.bits - 1)  # [strip, block, quad, lane, 4]
        weights = (codes - np.float32(self.zero)) * tiles["scales"][:, :, None, :, None]
        decoded: Floats = weights.transpose(0, 3, 1, 2, 4).reshape(len(strips) * LANES, -1)
        return decoded


WeightFormat = FloatFormat | IntegerFormat

F16 = FloatFormat("f16", np.dtype("<f2"))
BF16 = FloatFormat("bf16", np.dtype("<u2"))
Q4_0 = IntegerFormat("q4_0", bits=4)
Q8_0 = IntegerFormat("q8_0", bits=8)
FORMATS: dict[str, WeightFormat] = {each.name: each for each in (Q4_0, Q8_0, F16, BF16)}


@dataclass(frozen=True)
class Matrix:
    """Weights in tile layout, usually a view of a mapped file.

    The columns are cut into equal panels. Within a panel, each strip of 16 rows is one run of
    tiles. A range of panels is contiguous, and so is a range of strips when there is one panel.
    """

    format: WeightFormat
    data: Bytes  # [panels, strips, bytes of a run]

    @classmethod
    def from_strips(cls, format: WeightFormat, strips: Bytes, panels: int = 1) -> "Matrix":
        runs = strips.reshape(len(strips), panels, -1)
        return cls(format, np.ascontiguousarray(runs.transpose(1, 0, 2)))

    @property
    def rows(self) -> int:
        return int(self.data.shape[1]) * LANES

    @property
    def panel_width(self) -> int:
        return int(self.data.shape[2]) // self.format.tile_bytes * BLOCK

    @property
    def columns(self) -> int:
        return len(self.data) * self.panel_width

    def decode(self) -> Floats:
        """The weights as a plain [rows, columns] array."""
        return np.concatenate([self.format.decode(panel) for panel in self.data], axis=1)
