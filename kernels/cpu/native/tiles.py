"""Reads the tiles of any weight format. `format` is a constant, so tests of it cost nothing."""

from spmd.kernels.cpu.abi import INT8
from spmd.kernels.formats import BF16, F16, F32, LANES, VECTOR_BYTES, FormatConstants, Plane
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import Floats, Ints, inline
from spmd.kernels.runtime.native.memory import as_floats, as_halves, prefetch_to_l2
from spmd.kernels.runtime.native.vector import (
    load,
    load_bf16,
    load_half,
    load_ints,
    load_signed_bytes,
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
def tile_factor(tile: BytePtr, supers: BytePtr, factor: int, format: FormatConstants) -> Floats:
    """Returns one of the tile's scales. Factor number `format.scales` is its minimum."""
    if not format.has_supers:
        return load_half(as_halves(tile) + factor * LANES)
    unit = load_half(as_halves(supers) + factor // format.scales * LANES)
    return to_floats(load_signed_bytes(tile + factor * LANES)) * unit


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
def tile_quad(tile: BytePtr, quad: int, format: FormatConstants) -> Ints:
    """Returns the codes of columns 4 * quad to 4 * quad + 3 of each row, a byte each."""
    first, second = format.planes  # a loop over a tuple leaves numba's code for exceptions behind
    codes = plane_field(tile, quad, first)
    if second.width:
        codes = codes | plane_field(tile, quad, second)
    return codes
