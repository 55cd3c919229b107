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
SUPER_TILES = 8  # neighbouring tiles that share a super-scale


class Codes(NamedTuple):
    """A quantised matrix before tiling: weight = scale * (code - zero) - minimum."""

    codes: Bytes  # [rows, columns]
    factors: NDArray[Any]  # [rows, tiles, factors]: a tile's scales, then its minimum if it has one
    supers: NDArray[np.float16] | None = None  # [rows, tiles / 8, scale and minimum]: multipliers


@dataclass(frozen=True)
class FloatFormat:
    """Plain floating-point weights, column by column within a tile."""

    name: str
    dtype: np.dtype[Any]  # NumPy has no bf16, so that is kept as its bits
    super_bytes = 0

    @property
    def tile_bytes(self) -> int:
        return LANES * BLOCK * self.dtype.itemsize

    def pack(self, weights: Floats) -> Bytes:
        """[rows, columns] as [strips, bytes of that strip's tiles]."""
        values: NDArray[Any] = weights
        if self.dtype.kind == "u":
            bits = weights.view(np.uint32)
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
        return (
            _in_lanes(values.astype(self.dtype)).view(np.uint8).reshape(len(weights) // LANES, -1)
        )

    def unpack(self, strips: Bytes) -> Floats:
        stored = _in_rows(strips.view(self.dtype).reshape(len(strips), -1, LANES))
        if self.dtype.kind == "u":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32)


@dataclass(frozen=True)
class IntegerFormat:
    """Unsigned codes, with factors for each row of a tile. These options cover GGUF's formats."""

    name: str
    bits: int
    has_minimum: bool = False  # otherwise codes are centred on zero
    has_supers: bool = False  # factors are int8 multiples of an f16 super-scale, otherwise f16
    scales: int = 1  # across a tile's 32 columns

    @property
    def zero(self) -> int:
        return 0 if self.has_minimum else 1 << (self.bits - 1)

    @property
    def super_bytes(self) -> int:
        """For each strip and each 8 tiles."""
        return self.has_supers * 2 * LANES * (1 + self.has_minimum)

    @property
    def tile_bytes(self) -> int:
        return self._tile.itemsize

    @cached_property
    def _tile(self) -> np.dtype[np.void]:
        factors = ("i1" if self.has_supers else "<f2", (self.scales + self.has_minimum, LANES))
        return np.dtype([("factors", *factors), ("codes", "<u4", (self.bits, LANES))])

    @property
    def _planes(self) -> list[tuple[int, int]]:
        """The bits of a code, in fields that divide a byte: (lowest bit, width)."""
        return [(0, self.bits)] if self.bits in (4, 8) else [(0, 4), (4, self.bits - 4)]

    def pack(self, matrix: Codes) -> Bytes:
        """[rows, columns] as [strips, bytes of that strip's tiles]."""
        rows, blocks, _ = matrix.factors.shape
        tiles = np.zeros((rows // LANES, blocks), self._tile)
        tiles["factors"] = _in_lanes(matrix.factors)
        quads = _in_lanes(matrix.codes.view("<u4").reshape(rows, blocks, QUADS))
        # A plane of w bits is w vectors. Vector v holds quads v, v + w, ... from the low bits up.
        for low, width in self._planes:
            fields = quads >> low & np.uint32(0x01010101 * (2**width - 1))
            for first in range(0, QUADS, width):
                tiles["codes"][:, :, low : low + width] |= (
                    fields[:, :, first : first + width] << first
                )
        return tiles.view(np.uint8)

    def unpack(self, strips: Bytes) -> Codes:
        tiles = strips.view(self._tile)
        quads = np.zeros((*tiles.shape, QUADS, LANES), "<u4")
        for low, width in self._planes:
            mask = np.uint32(0x01010101 * (2**width - 1))
            for first in range(0, QUADS, width):
                field = tiles["codes"][:, :, low : low + width] >> first & mask
                quads[:, :, first : first + width] |= field << low
        codes = _in_rows(quads).view(np.uint8).reshape(len(strips) * LANES, -1)
        return Codes(codes, _in_rows(tiles["factors"]))

    def decode(self, matrix: Codes, skew: int = 0) -> Floats:
        """`skew` is the first tile's place under its super-scale."""
        factors = matrix.factors.astype(np.float32)
        rows, blocks, _ = factors.shape
        if matrix.supers is not None:
            factors *= matrix.supers[:, (np.arange(blocks) + skew) // SUPER_TILES]
        steps = matrix.codes.reshape(rows, blocks, self.scales, -1) - np.float32(self.zero)
        weights: Floats = steps * factors[:, :, : self.scales, None]
        if self.has_minimum:
            weights -= factors[:, :, -1:, None]
        return weights.reshape(rows, -1)


WeightFormat = FloatFormat | IntegerFormat

_FORMATS: list[WeightFormat] = [
    FloatFormat("f32", np.dtype("<f4")),
    FloatFormat("f16", np.dtype("<f2")),
    FloatFormat("bf16", np.dtype("<u2")),
    *(IntegerFormat(f"q{bits}_0", bits) for bits in (4, 5, 8)),
    *(IntegerFormat(f"q{bits}_1", bits, has_minimum=True) for bits in (4, 5)),
    *(IntegerFormat(f"q{bits}_k", bits, has_minimum=True, has_supers=True) for bits in (4, 5)),
    IntegerFormat("q6_k", 6, has_supers=True, scales=2),
    *(IntegerFormat(f"q{bits}_s", bits, has_supers=True) for bits in (4, 5, 6)),
]
FORMATS = {each.name: each for each in _FORMATS}


@dataclass(frozen=True)
class Matrix:
    """Weights in tile layout, usually a view of a mapped file.

    The columns are cut into equal panels. Within a panel, each strip of 16 rows is one run of
    tiles. A range of panels is contiguous, and so is a range of strips when there is one panel.
    """

    format: WeightFormat
    data: Bytes  # [panels, strips, bytes of a run], with any stride between panels
    supers: Bytes | None = None  # [strips, tiles / 8, format.super_bytes], with any strides
    skew: int = 0  # the first tile's place under its super-scale

    @classmethod
    def pack(cls, format: WeightFormat, content: Floats | Codes, panels: int = 1) -> "Matrix":
        supers = None
        if isinstance(content, Codes):
            assert isinstance(format, IntegerFormat)
            strips = format.pack(content)
            if content.supers is not None:
                supers = _in_lanes(content.supers).view(np.uint8)
                supers = supers.reshape(len(strips), -1, format.super_bytes)
        else:
            assert isinstance(format, FloatFormat)
            strips = format.pack(content)
        runs = strips.reshape(len(strips), panels, -1)
        return cls(format, np.ascontiguousarray(runs.transpose(1, 0, 2)), supers)

    @property
    def size(self) -> int:
        return self.data.nbytes + (0 if self.supers is None else self.supers.nbytes)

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
        strips = np.concatenate(list(self.data), axis=1)
        if isinstance(self.format, FloatFormat):
            return self.format.unpack(strips)
        codes = self.format.unpack(strips)
        if self.supers is not None:
            halves = self.supers.view("<f2").reshape(*self.supers.shape[:2], -1, LANES)
            codes = codes._replace(supers=_in_rows(halves))
        return self.format.decode(codes, self.skew)


def _in_lanes(array: NDArray[Any]) -> NDArray[Any]:
    """[rows, ...] as [strips, ..., lanes]"""
    return np.ascontiguousarray(np.moveaxis(array.reshape(-1, LANES, *array.shape[1:]), 1, -1))


def _in_rows(array: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(np.moveaxis(array, -1, 1)).reshape(-1, *array.shape[1:-1])
