"""Reads the tiles of the formats with a grid. grid_formats.py describes them."""

from spmd.kernels.cpu.native.lookup import look_up_entries
from spmd.kernels.formats import LANES, QUADS, VECTOR_BYTES, GridConstants
from spmd.kernels.grid_formats import EVEN_SIGNS, FREED_BITS, SIGN
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import Ints, inline
from spmd.kernels.runtime.native.vector import load_bytes, load_ints, splat_int

EACH_BYTE = 0x01010101


@inline
def field(word: Ints, first: int, bits: int) -> Ints:
    return (word >> first) & splat_int((1 << bits) - 1)


@inline
def parities(plane: Ints) -> Ints:
    """Returns the parity of each 8 weights' signs, in bits 0, 2, 4 and 6."""
    folded = plane ^ (plane >> 16)
    folded = folded ^ (folded >> 8)
    return (folded ^ (folded >> 1)) & splat_int(0x55)


@inline
def tile_header(tile: BytePtr, grid: GridConstants) -> Ints:
    header = splat_int(0)
    for n in range(grid.header_bytes):
        header = header | (load_bytes(tile + n * LANES) << (8 * n))
    if grid.sign_bits != EVEN_SIGNS:
        return header
    freed = parities(load_ints(tile + grid.signs_offset))
    freed = (freed | (freed >> 1)) & splat_int(0x33)
    return (header << FREED_BITS) | field(freed | (freed >> 2), 0, FREED_BITS)


@inline
def grid_scale(tile: BytePtr, scale: int, grid: GridConstants) -> Ints:
    stored = field(tile_header(tile, grid), scale * grid.scale_bits, grid.scale_bits)
    return (stored << 1) | splat_int(1)


@inline
def quad_signs(tile: BytePtr, quad: int, grid: GridConstants) -> Ints:
    if grid.sign_bits < EVEN_SIGNS:
        bit = grid.first_sign_bit + quad * grid.sign_bits // QUADS
        signs = splat_int(0) - field(tile_header(tile, grid), bit, 1)
    else:
        plane = load_ints(tile + grid.signs_offset)
        plane = plane ^ parities(plane) if grid.sign_bits == EVEN_SIGNS else plane
        signs = plane >> (quad - SIGN) if quad >= SIGN else plane << (SIGN - quad)
    return signs & splat_int(EACH_BYTE << SIGN)


@inline
def quad_levels(tile: BytePtr, quad: int, grid: GridConstants) -> Ints:
    """Entries are looked up in pairs, two apart, and LLVM shares each lookup among its quads."""
    entry, within = divmod(quad, grid.width // 4)
    pair, high_bits = entry & ~2, grid.index_bits - 8
    low = load_ints(tile + grid.header_bytes * LANES + pair // 4 * VECTOR_BYTES) >> (pair % 4 * 8)
    high = tile_header(tile, grid) >> (grid.first_index_bit + pair * high_bits)
    high = (field(high, 0, high_bits) << 8) | (field(high, 2 * high_bits, high_bits) << 24)
    both = look_up_entries(grid.first_entry, grid.index_bits, (low & splat_int(0xFF00FF)) | high)
    own = both >> 16 if entry & 2 else both & splat_int(0xFFFF)
    return ((own | (own << 12)) >> (2 * within)) & splat_int(
        EACH_BYTE * (7 if grid.width == 4 else 3)
    )


@inline
def grid_codes(tile: BytePtr, quad: int, grid: GridConstants) -> Ints:
    return quad_levels(tile, quad, grid) | quad_signs(tile, quad, grid)
