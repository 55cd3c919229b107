"""The formats of 1 to 3 bits, in which 4 or 8 weights are one entry of a grid (GGUF's IQ types).

Their codes are nibbles that go through a table, like those of IQ4_NL: a level in the low bits, and
a sign in the top one. Only their tiles differ, which hold grid indexes in place of bit planes.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.formats import (
    BLOCK,
    INT8,
    LANES,
    QUADS,
    Bytes,
    Codes,
    FormatConstants,
    GridConstants,
    IntegerFormat,
    in_lanes,
    in_rows,
)

Words = NDArray[Any]  # of uint32

# The grids, by the GGUF type that defines each, with the bits of an index.
INDEX_BITS = {"IQ3_XXS": 8, "IQ3_S": 9, "IQ2_XXS": 8, "IQ2_XS": 9, "IQ2_S": 10, "IQ1_S": 11}
FIRST_ENTRIES = dict(
    zip(INDEX_BITS, accumulate((1 << n for n in INDEX_BITS.values()), initial=0), strict=False)
)
SIGN = 3  # the bit of a code
EVEN_SIGNS = 28  # as `sign_bits`: each 8 weights have an even number of signs, which frees a bit
FREED_BITS = BLOCK - EVEN_SIGNS
EACH_BYTE = np.uint32(0x01010101)


@dataclass(frozen=True, kw_only=True)
class GridFormat(IntegerFormat):
    """A tile has a header of a few bytes, the low bytes of its indexes, and any plane of signs.

    From its low bits up, the header has the scales, the high bits of the indexes, and any signs
    that 8 or 32 weights share. With EVEN_SIGNS, its first 4 bits are the parities of the plane.
    """

    plane_widths: tuple[int, ...] = (4,)
    factor_type: int = INT8
    grid: str
    width: int  # weights in an entry
    sign_bits: int  # of a row's 32 weights
    scale_bits: int = 4  # a scale is 2 * that number + 1
    divisor: int  # of the super-scale

    @cached_property
    def layout(self) -> GridConstants:
        first_index_bit, entries = self.scales * self.scale_bits, BLOCK // self.width
        first_sign_bit = first_index_bit + entries * (INDEX_BITS[self.grid] - 8)
        header_bits = first_sign_bit + self.sign_bits * (not self._has_plane)
        header_bytes = -(-(header_bits - self._freed_bits) // 8)
        return GridConstants(
            first_entry=FIRST_ENTRIES[self.grid],
            index_bits=INDEX_BITS[self.grid],
            width=self.width,
            sign_bits=self.sign_bits,
            scale_bits=self.scale_bits,
            divisor=self.divisor,
            header_bytes=header_bytes,
            first_index_bit=first_index_bit,
            first_sign_bit=first_sign_bit,
            signs_offset=(header_bytes + entries) * LANES,
        )

    @property
    def tile_bytes(self) -> int:
        return self._record.itemsize

    @property
    def constants(self) -> FormatConstants:
        return super().constants._replace(grid=self.layout)

    def codes_of(self, indexes: NDArray[Any], signs: Bytes) -> Bytes:
        """Returns the codes of some entries, in a row. `signs` has a bit for each weight."""
        levels = _levels(self.grid).take(indexes.ravel(), axis=0).ravel()
        levels |= np.unpackbits(signs.ravel(), bitorder="little") << np.uint8(SIGN)
        return levels

    def factor_values(self, factors: NDArray[Any]) -> NDArray[np.float32]:
        return np.array(factors / self.divisor, np.float32)

    def pack(self, matrix: Codes) -> Bytes:
        rows, blocks, _ = matrix.factors.shape
        quads, layout = matrix.codes.view("<u4").reshape(rows, blocks, QUADS), self.layout
        indexes = _index_of_entry(self.grid)[_entries(quads & 7 * EACH_BYTE, self.width)]
        signs = quads >> SIGN & EACH_BYTE
        header = _join_fields(matrix.factors >> 1, self.scale_bits)
        header |= _join_fields(indexes >> 8, layout.index_bits - 8) << layout.first_index_bit
        tiles = np.zeros((rows // LANES, blocks), self._record)
        if self._has_plane:
            parities = split_fields(header, 1, self._freed_bits)
            plane = _join_fields(signs, 1) ^ _join_fields(parities, 2)
            tiles["signs"], header = in_lanes(plane[..., None]), header >> self._freed_bits
        else:
            shared = signs[..., :: QUADS // self.sign_bits] & 1
            header |= _join_fields(shared, 1) << layout.first_sign_bit
        tiles["header"] = in_lanes(split_fields(header, 8, layout.header_bytes))
        tiles["indexes"] = in_lanes(np.ascontiguousarray(indexes, np.uint8).view("<u4"))
        return tiles.view(np.uint8)

    def unpack(self, strips: Bytes) -> Codes:
        tiles, layout = strips.view(self._record), self.layout
        header = _join_fields(in_rows(tiles["header"]), 8)
        if self._has_plane:
            plane = in_rows(tiles["signs"])
            groups = np.arange(0, 2 * self._freed_bits, 2, dtype=np.uint32)
            parities = np.bitwise_count(plane >> groups & 3 * EACH_BYTE) & 1
            header = header << self._freed_bits | _join_fields(parities, 1)
            plane = plane ^ _join_fields(parities, 2)[..., None]
            signs = plane >> np.arange(QUADS, dtype=np.uint32) & EACH_BYTE
        else:
            shared = split_fields(header >> layout.first_sign_bit, 1, self.sign_bits)
            signs = shared.repeat(QUADS // self.sign_bits, axis=-1) * EACH_BYTE
        low = in_rows(tiles["indexes"]).view(np.uint8)
        high = split_fields(header >> layout.first_index_bit, layout.index_bits - 8, low.shape[-1])
        levels = _levels(self.grid)[low | high << 8].reshape(len(low), -1)
        codes = levels | signs.view(np.uint8).reshape(levels.shape) << SIGN
        return Codes(codes, 2 * split_fields(header, self.scale_bits, self.scales) + 1)

    @property
    def _has_plane(self) -> bool:
        return self.sign_bits >= EVEN_SIGNS

    @property
    def _freed_bits(self) -> int:
        return FREED_BITS if self.sign_bits == EVEN_SIGNS else 0

    @cached_property
    def _record(self) -> np.dtype[np.void]:
        header = "header", "u1", (self.layout.header_bytes, LANES)
        indexes = "indexes", "<u4", (QUADS // self.width, LANES)
        return np.dtype([header, indexes, ("signs", "<u4", (int(self._has_plane), LANES))])


def _signed(*sizes: int) -> tuple[int, ...]:
    padded = sizes + (0,) * (8 - len(sizes))
    return (*padded, *(-size for size in padded))


# IQ1's levels are -1, 0 and 1, and its sign says whether an eighth is added or taken away.
_IQ1 = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)
_IQ2 = _signed(8, 25, 43)
GRID_FORMATS = [
    GridFormat(name, table=table, grid=grid, width=width, sign_bits=signs, divisor=divisor, **rest)
    for name, table, grid, width, signs, divisor, rest in list[tuple[Any, ...]](
        [
            ("iq3_s", _signed(*range(1, 16, 2)), "IQ3_S", 4, 32, 1, {}),
            ("iq3_xxs", _signed(*range(4, 56, 8), 62), "IQ3_XXS", 4, EVEN_SIGNS, 4, {}),
            ("iq2_s", _IQ2, "IQ2_S", 8, 32, 8, {"scales": 2}),
            ("iq2_xs", _IQ2, "IQ2_XS", 8, EVEN_SIGNS, 8, {"scales": 2}),
            ("iq2_xxs", _IQ2, "IQ2_XXS", 8, EVEN_SIGNS, 8, {}),
            ("iq1_m", _IQ1, "IQ1_S", 8, 4, 8, {"scale_bits": 3, "scales": 2}),
            ("iq1_s", _IQ1, "IQ1_S", 8, 1, 8, {"scale_bits": 3}),
        ]
    )
]


@cache
def all_grids() -> NDArray[np.uint16]:
    """Every grid's entries as kernels read them, and one to spare for a read of 32 bits."""
    return np.concatenate([*map(grid_entries, INDEX_BITS), np.zeros(1, np.uint16)])


@cache
def _levels(grid: str) -> Bytes:
    """[entry, weight]: which of the grid's values each weight has, counted from the least."""
    import gguf  # slow to import, and ranks do not need it

    definition = getattr(gguf.quants, grid)
    definition.init_grid()
    values = definition.grid.reshape(definition.grid_shape)
    return np.array(np.searchsorted(definition.grid_map, values), np.uint8)


def grid_entries(grid: str) -> NDArray[np.uint16]:
    levels = _levels(grid)
    return _entries(levels.view("<u4"), levels.shape[1]).ravel()


@cache
def _index_of_entry(grid: str) -> NDArray[np.uint16]:
    indexes, entries = np.zeros(1 << 16, np.uint16), grid_entries(grid)
    indexes[entries] = np.arange(len(entries))
    return indexes


def _entries(quads: Words, width: int) -> NDArray[np.uint16]:
    """Folds quads of levels into entries of 16 bits, which `entry | entry << 12` unfolds.

    That leaves a nibble at the bottom of each byte: one level, or those of two quads.
    """
    nibbles = quads if width == 4 else quads[..., ::2] | quads[..., 1::2] << 2
    return np.array(nibbles | nibbles >> 12, np.uint16)


def _join_fields(fields: NDArray[Any], bits: int) -> Words:
    joined = np.zeros(fields.shape[:-1], np.uint32)
    for n in range(fields.shape[-1]):
        joined |= fields[..., n].astype(np.uint32) << n * bits
    return joined


def split_fields(words: Words, bits: int, count: int) -> Words:
    shifts = np.arange(count, dtype=np.uint32) * np.uint32(bits)
    fields: Words = (words[..., None] >> shifts) & np.uint32(2**bits - 1)
    return fields
