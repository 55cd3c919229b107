"""One tile of integer weights times a block of int8 activations from each of several rows."""

from spmd.kernels.cpu.abi import BytePtr, TileCode
from spmd.kernels.cpu.native.dot import (
    NARROW,
    begin_dots,
    code_parts,
    dot,
    dots_before_overflow,
    end_dots,
)
from spmd.kernels.cpu.native.language import FloatsPtr, Ints, IntsPtr, inline
from spmd.kernels.cpu.native.memory import as_floats, as_ints, int_registers
from spmd.kernels.cpu.native.tiles import bit_field, tile_factor, tile_quad
from spmd.kernels.cpu.native.vector import float_bits, fma, from_bits, splat, splat_int, to_floats
from spmd.kernels.formats import BLOCK, QUADS


@inline
def unpacked_vectors(code: TileCode) -> int:
    return QUADS * code_parts(code.bits) + code.scales + code.has_minimum


@inline
def unpack(tile: BytePtr, supers: BytePtr, into: IntsPtr, code: TileCode) -> None:
    """Each part of each quad, ready for `dot`, and then the factors."""
    parts = code_parts(code.bits)
    width = code.bits // parts
    for part in range(parts):
        for quad in range(QUADS):
            into[part * QUADS + quad] = bit_field(
                tile_quad(tile, quad, code), part * width, width, 0
            )
    for factor in range(code.scales + code.has_minimum):
        into[parts * QUADS + factor] = float_bits(tile_factor(tile, supers, factor, code))


@inline
def zero_offset(block: BytePtr, scale: int, code: TileCode) -> Ints:
    """What turns a dot product with codes into one with their signed values."""
    return splat_int(0 if code.has_minimum else as_ints(block + BLOCK)[1 + scale])


@inline
def add_dots(
    exact: IntsPtr, height: int, tile: IntsPtr, first: int, count: int, x: BytePtr, x_step: int
) -> None:
    """Adds `count` of the unpacked vectors, times the activations in their columns."""
    sums = int_registers()
    for step in range(count):
        codes = tile[first + step]
        for row in range(height):
            activations = splat_int(as_ints(x + row * x_step)[(first + step) % QUADS])
            if step == 0:
                sums[row] = begin_dots(exact[row], codes, activations)
            else:
                sums[row] = dot(sums[row], codes, activations)
    for row in range(height):
        exact[row] = end_dots(exact[row], sums[row], first // QUADS)


@inline
def accumulate(
    totals: FloatsPtr, height: int, tile: IntsPtr, x: BytePtr, x_step: int, code: TileCode
) -> None:
    exact, vectors = int_registers(), QUADS * code_parts(code.bits)
    each = vectors // code.scales
    run = min(dots_before_overflow(code.bits), each)
    for scale in range(code.scales):
        for row in range(height):
            exact[row] = splat_int(0) if NARROW else zero_offset(x + row * x_step, scale, code)
        for n in range(each // run):
            add_dots(exact, height, tile, scale * each + n * run, run, x, x_step)
        for row in range(height):
            block = x + row * x_step
            if NARROW:  # wide sums start from the offset for free; narrow ones would spill it
                exact[row] = exact[row] + zero_offset(block, scale, code)
            factor = from_bits(tile[vectors + scale]) * splat(as_floats(block + BLOCK)[0])
            totals[row] = fma(to_floats(exact[row]), factor, totals[row])
            if code.has_minimum:
                minus_sum = splat(as_floats(block + BLOCK)[1])
                totals[row] = fma(from_bits(tile[vectors + 1]), minus_sum, totals[row])
