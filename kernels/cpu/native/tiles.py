"""Reading the tiles of integer weight formats."""

from spmd.kernels.cpu.abi import BytePtr, TileCode
from spmd.kernels.cpu.native.language import Floats, Ints, inline
from spmd.kernels.cpu.native.memory import as_halves
from spmd.kernels.cpu.native.vector import load_half, load_ints, splat_int
from spmd.kernels.formats import LANES

VECTOR_BYTES = 4 * LANES


@inline
def tile_scales(tile: BytePtr) -> Floats:
    return load_half(as_halves(tile))


@inline
def bit_field(x: Ints, shift: int, bits: int) -> Ints:
    """The same bits of every byte."""
    return (x >> shift) & splat_int(0x01010101 * ((1 << bits) - 1))


@inline
def tile_quad(tile: BytePtr, quad: int, code: TileCode) -> Ints:
    """Columns 4 * quad to 4 * quad + 3 of each row, a byte each."""
    packed = load_ints(tile + 2 * LANES + quad % code.bits * VECTOR_BYTES)
    return bit_field(packed, quad // code.bits * code.bits, code.bits)
