"""Weight formats, and the tile layout that files store and kernels read.

A block is 32 consecutive weights of one row, as in GGUF. A tile is one block from each of 16 rows,
with one row in each vector lane, so a kernel never sums across lanes and a row's result does not
depend on its neighbours. A strip is all the tiles of those 16 rows.

Each format is described once, in format_registry.py. The NumPy reader below, the CPU kernels and
the OpenCL kernels take every offset and width from that description, through `FormatConstants`.
"""

from dataclasses import dataclass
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
TABLE_SIZE = 16
F16, BF16, F32 = 1, 2, 3  # float types
# The other types of a factor. All but E8M0, a power of two, are multiples of a super-scale.
INT8, UINT4, E8M0, E4M3 = 4, 5, 6, 7


class Plane(NamedTuple):
    """Some bits of every code of a tile, stored together in `width` vectors of 32-bit lanes.

    Byte n of a lane belongs to column n of a quad. Vector v holds quads v, v + width, ...
    from each byte's low bits up.
    """

    low_bit: int  # the lowest bit of the code that it holds
    width: int  # 1, 2, 4 or 8 bits
    offset: int  # in bytes, from the start of the tile


NO_PLANE = Plane(0, 0, 0)


class GridConstants(NamedTuple):
    """See `grid_formats.GridFormat`."""

    first_entry: int  # of its grid, in `all_grids`
    index_bits: int
    width: int
    sign_bits: int
    scale_bits: int
    divisor: int
    header_bytes: int
    first_index_bit: int  # in the header, of the first index's high bits
    first_sign_bit: int
    signs_offset: int  # in bytes, of the plane of signs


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
    factor_type: int = F16
    half_type: int = F16
    table_bits: int = 0  # of the codes that are looked up in `table`, if any are
    table: tuple[int, ...] = (0,) * (TABLE_SIZE // 4)  # each value plus `zero`, four to a word
    grid: GridConstants | None = None


class Codes(NamedTuple):
    """A quantised matrix before tiling. See `IntegerFormat`."""

    codes: Bytes  # [rows, columns]
    factors: NDArray[Any]  # [rows, tiles, factors]: a tile's scales, then any minimums
    supers: NDArray[Any] | None = None  # [rows, super-blocks, scale and minimum]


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
        strips = in_lanes(values.astype(self.dtype))
        return strips.view(np.uint8).reshape(len(strips), -1)

    def unpack(self, strips: Bytes) -> Floats:
        stored = in_rows(strips.view(self.dtype).reshape(len(strips), -1, LANES))
        if self.float_type == BF16:
            return _from_bf16(stored)
        return stored.astype(np.float32)


@dataclass(frozen=True)
class IntegerFormat:
    """Quantised weights: scale * (code - zero) - minimum, or else scale * table[code].

    A tile holds its factors, 16 lanes each: the scales, then as many minimums if it has them. Two
    UINT4 factors share a byte. The bit planes of its unsigned codes follow.
    """

    name: str
    plane_widths: tuple[int, ...]  # from the code's low bits up
    has_minimum: bool = False  # otherwise codes are centred on zero
    factor_type: int = F16
    scales: int = 1  # across a tile's 32 columns. Two need a super-scale.
    super_tiles: int = SUPER_TILES  # that share a super-scale
    table: tuple[int, ...] = ()  # the int8 value of each code, of up to 4 bits
    half_type: int = F16  # or BF16, which then takes F16's place in the factors or super-scales

    @property
    def code_bits(self) -> int:
        return sum(self.plane_widths)

    @property
    def bits(self) -> int:
        """Of the unsigned integers that kernels multiply: the codes, or their values."""
        if not self.table:
            return self.code_bits
        needed = 1 + max(max(self.table), ~min(self.table)).bit_length()
        return needed if needed < 7 else 8  # 16-bit sums overflow too soon with 7

    @property
    def zero(self) -> int:
        return 0 if self.has_minimum else 1 << (self.bits - 1)

    @property
    def factor_count(self) -> int:
        return self.scales * (1 + self.has_minimum)

    @property
    def has_supers(self) -> bool:
        return self.factor_type not in (F16, E8M0)

    @property
    def super_dtype(self) -> np.dtype[Any]:
        return np.dtype("<f4" if self.factor_type == E4M3 else "<f2")

    @property
    def super_bytes(self) -> int:
        """For each super-block of a strip: a vector of scales, and one of minimums."""
        return self.super_dtype.itemsize * LANES * (1 + self.has_minimum) * self.has_supers

    @property
    def tile_bytes(self) -> int:
        return self._factors.itemsize + self.code_bits * VECTOR_BYTES

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        low_bits = accumulate(self.plane_widths, initial=0)
        return tuple(
            Plane(low_bit, width, self._factors.itemsize + low_bit * VECTOR_BYTES)
            for low_bit, width in zip(low_bits, self.plane_widths, strict=False)
        )

    @property
    def constants(self) -> FormatConstants:
        assert len(self.planes) <= MAX_PLANES and (self.scales == 1 or self.has_supers)
        table = bytes(value + self.zero for value in self.table).ljust(TABLE_SIZE, b"\0")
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
            factor_type=self.factor_type,
            half_type=self.half_type,
            table_bits=self.code_bits if self.table else 0,
            table=tuple(np.frombuffer(table, "<u4").tolist()),
        )

    @cached_property
    def _factors(self) -> np.dtype[Any]:
        count = -(-self.factor_count // 2) if self.factor_type == UINT4 else self.factor_count
        return np.dtype(({F16: "<f2", INT8: "i1"}.get(self.factor_type, "u1"), (count, LANES)))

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
        factors = self.to_stored(matrix.factors) if self.factor_type == F16 else matrix.factors
        if self.factor_type == UINT4:
            factors = factors[..., ::2].astype(np.uint8)
            factors[..., : self.factor_count // 2] |= matrix.factors[..., 1::2].astype("u1") << 4
        tiles["factors"] = in_lanes(factors)
        quads = in_lanes(matrix.codes.view("<u4").reshape(rows, blocks, QUADS))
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
        codes = in_rows(quads).view(np.uint8).reshape(len(strips) * LANES, -1)
        factors = in_rows(tiles["factors"])
        factors = self.from_stored(factors) if self.factor_type == F16 else factors
        if self.factor_type == UINT4:
            factors = (factors[..., None] >> [0, 4] & 15).reshape(*factors.shape[:2], -1)
        return Codes(codes, factors[..., : self.factor_count])

    def decode(self, matrix: Codes, super_offset: int = 0) -> Floats:
        """Returns the weights as [rows, columns]. See `Matrix` for `super_offset`."""
        factors = self.factor_values(matrix.factors)
        rows, blocks, _ = factors.shape
        factors = factors.reshape(rows, blocks, -1, self.scales, 1)  # the scales, and any minimums
        if matrix.supers is not None:
            columns = (np.arange(blocks) + super_offset) // self.super_tiles
            factors = factors * matrix.supers[:, columns, :, None, None]
        codes = matrix.codes.reshape(rows, blocks, self.scales, -1)
        table = np.array(self.table, np.float32)
        values = table[codes] if self.table else codes - np.float32(self.zero)
        weights: Floats = values * factors[:, :, 0]
        if self.has_minimum:
            weights -= factors[:, :, 1]
        return weights.reshape(rows, -1)

    def to_stored(self, scales: NDArray[Any]) -> NDArray[Any]:
        """Returns float factors or super-scales as they are stored. BF16's bits pose as F16's."""
        if self.half_type == BF16:
            return (scales.astype(np.float32).view(np.uint32) >> 16).astype("<u2").view("<f2")
        return scales.astype(self.super_dtype)

    def from_stored(self, scales: NDArray[Any]) -> NDArray[Any]:
        return _from_bf16(scales.view("<u2")) if self.half_type == BF16 else scales

    def factor_values(self, factors: NDArray[Any]) -> Floats:
        """E8M0 and E4M3 count half, since the table of FP4 has its values doubled."""
        if self.factor_type == E8M0:
            return np.ldexp(np.float32(1), factors.astype(np.int32) - 128)
        if self.factor_type == E4M3:  # moved into an f16, it lacks 8 of that exponent's bias
            return (factors.astype(np.uint16) << 7).view(np.float16).astype(np.float32) * 128
        return factors.astype(np.float32)


WeightFormat = FloatFormat | IntegerFormat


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
                supers = in_lanes(format.to_stored(content.supers)).view(np.uint8)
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
            supers = self.format.from_stored(self.supers.view(self.format.super_dtype))
            codes = codes._replace(supers=in_rows(supers.reshape(*supers.shape[:2], -1, LANES)))
        return self.format.decode(codes, self.super_offset)


def _from_bf16(bits: NDArray[np.uint16]) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _byte_mask(width: int) -> np.uint32:
    """Returns a mask of the low `width` bits of each of a word's bytes."""
    return np.uint32(0x01010101 * (2**width - 1))


def in_lanes(array: NDArray[Any]) -> NDArray[Any]:
    """[rows, ...] as [strips, ..., lanes]"""
    strips = array.reshape(len(array) // LANES, LANES, *array.shape[1:])
    return np.ascontiguousarray(np.moveaxis(strips, 1, -1))


def in_rows(array: NDArray[Any]) -> NDArray[Any]:
    """The inverse of `in_lanes`."""
    shape = len(array) * LANES, *array.shape[1:-1]
    return np.ascontiguousarray(np.moveaxis(array, -1, 1)).reshape(shape)
