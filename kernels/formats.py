"""Weight formats, and the tile layout that files store and kernels read.

A block is 32 consecutive weights of one row, as in GGUF. A tile is one block from each of 16 rows,
with one row in each vector lane, so a kernel never sums across lanes and a row's result does not
depend on its neighbours. A strip is all the tiles of those 16 rows.

Each format is described once, in `FORMATS`. The NumPy reader below, the CPU kernels and the OpenCL
kernels take every offset and width from that description, through `FormatConstants`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

LANES = 16  # rows in a tile
BLOCK = 32  # columns in a tile
QUADS = BLOCK // 4  # a quad is four columns, which an integer dot product takes at a time
SUPER_TILES = 8  # neighbouring tiles that usually share a super-scale: a K-quant's super-block
VECTOR_BYTES = 4 * LANES
MAX_PLANES = 2
F16, BF16, F32 = 1, 2, 3  # float types


class Plane(NamedTuple):
    """Some bits of every code of a tile, stored together in `width` vectors of 32-bit lanes.

    Byte n of a lane belongs to column n of a quad. Vector v holds quads v, v + width, ...
    from each byte's low bits up.
    """

    low_bit: int  # the lowest bit of the code that it holds
    width: int  # 1, 2, 4 or 8 bits
    offset: int  # in bytes, from the start of the tile


NO_PLANE = Plane(0, 0, 0)


class FormatConstants(NamedTuple):
    """A format as the integers that a kernel is compiled for."""

    tile_bytes: int
    float_type: int  # or 0 for integer codes
    # Padded with NO_PLANE, so that numba compiles its helpers once for all formats.
    planes: tuple[Plane, ...] = (NO_PLANE,) * MAX_PLANES
    bits: int = 0
    zero: int = 0
    scales: int = 1
    has_minimum: int = 0
    has_supers: int = 0
    super_bytes: int = 0
    super_tiles: int = SUPER_TILES


class Codes(NamedTuple):
    """A quantised matrix before tiling: weight = scale * (code - zero) - minimum."""

    codes: Bytes  # [rows, columns]
    factors: NDArray[Any]  # [rows, tiles, factors]: a tile's scales, then its minimum if it has one
    supers: NDArray[np.float16] | None = None  # [rows, super-blocks, scale and minimum]


@dataclass(frozen=True)
class FloatFormat:
    """Plain floating-point weights, column by column within a tile."""

    name: str
    float_type: int
    dtype: np.dtype[Any]  # NumPy has no bf16, so that is kept as its bits
    super_bytes = 0
    super_tiles = SUPER_TILES

    @property
    def tile_bytes(self) -> int:
        return LANES * BLOCK * self.dtype.itemsize

    @property
    def constants(self) -> FormatConstants:
        return FormatConstants(self.tile_bytes, self.float_type)

    def pack(self, weights: Floats) -> Bytes:
        """[rows, columns] as [strips, bytes of that strip's tiles]."""
        values: NDArray[Any] = weights
        if self.float_type == BF16:
            bits = weights.view(np.uint32)
            values = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to nearest, ties to even
        strips = _in_lanes(values.astype(self.dtype))
        return strips.view(np.uint8).reshape(len(strips), -1)

    def unpack(self, strips: Bytes) -> Floats:
        stored = _in_rows(strips.view(self.dtype).reshape(len(strips), -1, LANES))
        if self.float_type == BF16:
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32)


@dataclass(frozen=True)
class IntegerFormat:
    """Quantised weights: scale * (code - zero) - minimum.

    A tile holds its factors, 16 lanes each: the scales, then the minimum if there is one. The bit
    planes of its unsigned codes follow.
    """

    name: str
    plane_widths: tuple[int, ...]  # from the code's low bits up
    has_minimum: bool = False  # otherwise codes are centred on zero
    has_supers: bool = False  # factors are int8 multiples of an f16 super-scale, otherwise f16
    scales: int = 1  # across a tile's 32 columns
    super_tiles: int = SUPER_TILES  # that share a super-scale

    @property
    def bits(self) -> int:
        return sum(self.plane_widths)

    @property
    def zero(self) -> int:
        return 0 if self.has_minimum else 1 << (self.bits - 1)

    @property
    def super_bytes(self) -> int:
        """For each super-block of a strip: an f16 vector of scales, and one of minimums."""
        return 2 * LANES * (1 + self.has_minimum) if self.has_supers else 0

    @property
    def tile_bytes(self) -> int:
        return self._factors.itemsize + self.bits * VECTOR_BYTES

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        low_bits = accumulate(self.plane_widths, initial=0)
        return tuple(
            Plane(low_bit, width, self._factors.itemsize + low_bit * VECTOR_BYTES)
            for low_bit, width in zip(low_bits, self.plane_widths, strict=False)
        )

    @cached_property
    def constants(self) -> FormatConstants:
        assert len(self.planes) <= MAX_PLANES
        return FormatConstants(
            tile_bytes=self.tile_bytes,
            float_type=0,
            planes=self.planes + (NO_PLANE,) * (MAX_PLANES - len(self.planes)),
            bits=self.bits,
            zero=self.zero,
            scales=self.scales,
            has_minimum=int(self.has_minimum),
            has_supers=int(self.has_supers),
            super_bytes=self.super_bytes,
            super_tiles=self.super_tiles,
        )

    @cached_property
    def _factors(self) -> np.dtype[Any]:
        shape = self.scales + self.has_minimum, LANES
        return np.dtype(("i1" if self.has_supers else "<f2", shape))

    @cached_property
    def _tile(self) -> np.dtype[np.void]:
        """A tile as a NumPy record, with a field for the factors and one for each plane."""
        return np.dtype(
            {
                "names": ["factors", *map(str, self.planes)],
                "formats": [self._factors, *(("<u4", (each.width, LANES)) for each in self.planes)],
                "offsets": [0, *(each.offset for each in self.planes)],
            }
        )

    def pack(self, matrix: Codes) -> Bytes:
        """[rows, columns] as [strips, bytes of that strip's tiles]."""
        rows, blocks, _ = matrix.factors.shape
        tiles = np.zeros((rows // LANES, blocks), self._tile)
        tiles["factors"] = _in_lanes(matrix.factors)
        quads = _in_lanes(matrix.codes.view("<u4").reshape(rows, blocks, QUADS))
        for plane in self.planes:
            fields = (quads >> plane.low_bit) & _byte_mask(plane.width)
            for first in range(0, QUADS, plane.width):
                tiles[str(plane)] |= fields[:, :, first : first + plane.width] << first
        return tiles.view(np.uint8)

    def unpack(self, strips: Bytes) -> Codes:
        tiles = strips.view(self._tile)
        quads = np.zeros((*tiles.shape, QUADS, LANES), "<u4")
        for plane in self.planes:
            for first in range(0, QUADS, plane.width):
                fields = (tiles[str(plane)] >> first) & _byte_mask(plane.width)
                quads[:, :, first : first + plane.width] |= fields << plane.low_bit
        codes = _in_rows(quads).view(np.uint8).reshape(len(strips) * LANES, -1)
        return Codes(codes, _in_rows(tiles["factors"]))

    def decode(self, matrix: Codes, super_offset: int = 0) -> Floats:
        """Returns the weights as [rows, columns]. See `Matrix` for `super_offset`."""
        factors = matrix.factors.astype(np.float32)
        rows, blocks, _ = factors.shape
        if matrix.supers is not None:
            factors *= matrix.supers[:, (np.arange(blocks) + super_offset) // self.super_tiles]
        steps = matrix.codes.reshape(rows, blocks, self.scales, -1) - np.float32(self.zero)
        weights: Floats = steps * factors[:, :, : self.scales, None]
        if self.has_minimum:
            weights -= factors[:, :, -1:, None]
        return weights.reshape(rows, -1)


WeightFormat = FloatFormat | IntegerFormat

_FORMATS: list[WeightFormat] = [
    FloatFormat("f32", F32, np.dtype("<f4")),
    FloatFormat("f16", F16, np.dtype("<f2")),
    FloatFormat("bf16", BF16, np.dtype("<u2")),
    IntegerFormat("q4_0", (4,)),
    IntegerFormat("q5_0", (4, 1)),
    IntegerFormat("q8_0", (8,)),
    IntegerFormat("q4_1", (4,), has_minimum=True),
    IntegerFormat("q5_1", (4, 1), has_minimum=True),
    IntegerFormat("q4_k", (4,), has_minimum=True, has_supers=True),
    IntegerFormat("q5_k", (4, 1), has_minimum=True, has_supers=True),
    IntegerFormat("q6_k", (4, 2), has_supers=True, scales=2),
    IntegerFormat("q4_s", (4,), has_supers=True),
    IntegerFormat("q5_s", (4, 1), has_supers=True),
    IntegerFormat("q6_s", (4, 2), has_supers=True),
]
# By the format that each derives from: the same with a super-scale for each 128 columns. It can
# hold the same values when heads of that width change places.
HALVED_SUPERS = {
    each.name: replace(each, name=f"{each.name}_128", super_tiles=SUPER_TILES // 2)
    for each in _FORMATS
    if isinstance(each, IntegerFormat) and each.has_supers
}
FORMATS = {each.name: each for each in (*_FORMATS, *HALVED_SUPERS.values())}


@dataclass(frozen=True)
class Matrix:
    """Weights in tile layout, usually a view of a mapped file.

    The columns are cut into equal panels. Within a panel, each strip of 16 rows is one run of
    tiles. A range of panels is contiguous, and so is a range of strips when there is one panel.
    """

    format: WeightFormat
    data: Bytes  # [panels, strips, bytes of a run], with any stride between panels
    supers: Bytes | None = None  # [strips, super-blocks, format.super_bytes], with any strides
    super_offset: int = 0  # the first tile's index among those that share its super-scale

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
        return self.format.decode(codes, self.super_offset)


def _byte_mask(width: int) -> np.uint32:
    """Returns a mask of the low `width` bits of each of a word's bytes."""
    return np.uint32(0x01010101 * (2**width - 1))


def _in_lanes(array: NDArray[Any]) -> NDArray[Any]:
    """[rows, ...] as [strips, ..., lanes]"""
    return np.ascontiguousarray(np.moveaxis(array.reshape(-1, LANES, *array.shape[1:]), 1, -1))


def _in_rows(array: NDArray[Any]) -> NDArray[Any]:
    """The inverse of `_in_lanes`."""
    return np.ascontiguousarray(np.moveaxis(array, -1, 1)).reshape(-1, *array.shape[1:-1])
