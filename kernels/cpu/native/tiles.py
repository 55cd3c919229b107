"""Reading the tiles of every weight format. The format is a constant, so its tests cost nothing."""

from spmd.kernels.cpu.abi import BF16, BYTE, F16, SINGLE, TileCode
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import Floats, Ints, inline
from spmd.kernels.runtime.native.memory import as_floats, as_halves, prefetch_to_l2
from spmd.kernels.runtime.native.vector import (
    load,
    load_brain_half,
    load_half,
    load_ints,
    load_signed_bytes,
    splat_int,
    to_floats,
)

VECTOR_BYTES = 4 * LANES


@inline
def prefetch_tile(tile: BytePtr, code: TileCode) -> None:
    for line in range((code.tile_bytes + 63) // 64):
        prefetch_to_l2(tile + 64 * line)


@inline
def float_bytes(kind: int) -> int:
    return 4 if kind == SINGLE else 1 if kind == BYTE else 2


@inline
def load_floats(weights: BytePtr, index: int, kind: int) -> Floats:
    if kind == F16:
        return load_half(as_halves(weights) + index)
    if kind == BF16:
        return load_brain_half(as_halves(weights) + index)
    if kind == BYTE:
        return to_floats(load_signed_bytes(weights + index))
    return load(as_floats(weights) + index)


@inline
def tile_factor(tile: BytePtr, supers: BytePtr, factor: int, code: TileCode) -> Floats:
    """One of the tile's scales, or after them its minimum."""
    if not code.has_supers:
        return load_half(as_halves(tile) + factor * LANES)
    unit = load_half(as_halves(supers) + factor // code.scales * LANES)
    return to_floats(load_signed_bytes(tile + factor * LANES)) * unit


@inline
def bit_field(x: Ints, low: int, width: int, to: int) -> Ints:
    """The same bits of every byte, moved to start at bit `to`."""
    moved = x >> low - to if low >= to else x << to - low
    return moved & splat_int(0x01010101 * ((1 << width) - 1 << to))


@inline
def plane_field(codes: BytePtr, quad: int, low: int, width: int) -> Ints:
    packed = load_ints(codes + (low + quad % width) * VECTOR_BYTES)
    return bit_field(packed, quad - quad % width, width, low)


@inline
def tile_quad(tile: BytePtr, quad: int, code: TileCode) -> Ints:
    """Columns 4 * quad to 4 * quad + 3 of each row, a byte each."""
    codes = tile + (code.tile_bytes - code.bits * VECTOR_BYTES)
    if code.bits == 4 or code.bits == 8:
        return plane_field(codes, quad, 0, code.bits)
    return plane_field(codes, quad, 0, 4) | plane_field(codes, quad, 4, code.bits - 4)
