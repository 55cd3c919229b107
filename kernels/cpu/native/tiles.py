"""Reads the tiles of any weight format. `format` is a constant, so tests of it cost nothing."""

from spmd.kernels.cpu.native.grid_tiles import grid_codes, grid_scale
from spmd.kernels.cpu.native.lookup import look_up_bytes
from spmd.kernels.formats import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    INT8,
    LANES,
    UINT4,
    VECTOR_BYTES,
    FormatConstants,
    GridConstants,
    Plane,
)
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import Floats, Ints, inline
from spmd.kernels.runtime.native.memory import as_floats, as_halves, prefetch_to_l2
from spmd.kernels.runtime.native.vector import (
    from_bits,
    load,
    load_bf16,
    load_bytes,
    load_half,
    load_ints,
    load_signed_bytes,
    splat,
    splat_int,
    to_floats,
)


@inline
def prefetch_tile(tile: BytePtr, format: FormatConstants) -> None:
    for line in range((format.tile_bytes + 63) // 64):
        prefetch_to_l2(tile + 64 * line)


@inline
def float_bytes(dtype: int) -> int:
    return 4 if dtype == F32 else 1 if dtype == INT8 else 2


@inline
def load_floats(weights: BytePtr, index: int, dtype: int) -> Floats:
    if dtype == F16:
        return load_half(as_halves(weights) + index)
    if dtype == BF16:
        return load_bf16(as_halves(weights) + index)
    if dtype == INT8:
        return to_floats(load_signed_bytes(weights + index))
    return load(as_floats(weights) + index)


@inline
def integer_factor(
    tile: BytePtr, factor: int, format: FormatConstants, grid: GridConstants | None
) -> Ints:
    """Returns a factor that is stored as an integer. Minimums are numbered after the scales."""
    if grid is not None:
        return grid_scale(tile, factor, grid)
    if format.factor_type == UINT4:
        return (load_bytes(tile + factor // 2 * LANES) >> (factor % 2 * 4)) & splat_int(15)
    return load_signed_bytes(tile + factor * LANES)


@inline
def own_factor(tile: BytePtr, factor: int, format: FormatConstants) -> Floats:
    """Returns a factor without its super-scale. See `IntegerFormat.factor_values`."""
    if format.factor_type == F16:
        return load_floats(tile, factor * LANES, format.half_type)
    if format.factor_type == E8M0:
        return from_bits(load_bytes(tile + factor * LANES) << 23) * splat(0.5)
    if format.factor_type == E4M3:
        return from_bits(load_bytes(tile + factor * LANES) << 20) * splat(2.0**119)
    return to_floats(integer_factor(tile, factor, format, format.grid))


@inline
def super_scale(
    supers: BytePtr, index: int, format: FormatConstants, grid: GridConstants | None
) -> Floats:
    if grid is not None:
        return load_half(as_halves(supers)) * splat(1 / grid.divisor)
    return load_floats(
        supers, index * LANES, F32 if format.factor_type == E4M3 else format.half_type
    )


@inline
def tile_factor(tile: BytePtr, supers: BytePtr, factor: int, format: FormatConstants) -> Floats:
    own = own_factor(tile, factor, format)
    if not format.has_supers:
        return own
    return own * super_scale(supers, factor // format.scales, format, format.grid)


@inline
def bit_field(x: Ints, low: int, width: int, to: int) -> Ints:
    """Returns `width` bits of every byte, moved from bit `low` to bit `to`."""
    moved = x >> (low - to) if low >= to else x << (to - low)
    mask = ((1 << width) - 1) << to
    return moved & splat_int(0x01010101 * mask)


@inline
def plane_field(tile: BytePtr, quad: int, plane: Plane) -> Ints:
    """Returns one plane's bits of a quad, in their places within the codes."""
    vector = quad % plane.width
    packed = load_ints(tile + plane.offset + vector * VECTOR_BYTES)
    return bit_field(packed, quad - vector, plane.width, plane.low_bit)


@inline
def quad_codes(
    tile: BytePtr, quad: int, format: FormatConstants, grid: GridConstants | None
) -> Ints:
    """`grid` is an argument so that numba compiles nothing of grids for other formats."""
    if grid is not None:
        return grid_codes(tile, quad, grid)
    first, second = format.planes  # a loop over a tuple leaves numba's code for exceptions behind
    codes = plane_field(tile, quad, first)
    if second.width:
        codes = codes | plane_field(tile, quad, second)
    return codes


@inline
def tile_quad(tile: BytePtr, quad: int, format: FormatConstants) -> Ints:
    """Returns columns 4 * quad to 4 * quad + 3 of each row, a byte each, counted from `zero`."""
    codes, (a, b, c, d) = quad_codes(tile, quad, format, format.grid), format.table
    return look_up_bytes(codes, a, b, c, d) if format.table_bits else codes
