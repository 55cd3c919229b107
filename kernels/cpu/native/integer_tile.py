"""One tile of integer weights times a block of int8 activations from each of several rows."""

from spmd.kernels.cpu.abi import BytePtr, TileCode
from spmd.kernels.cpu.native.dot import (
    NARROW,
    PAIRS,
    SIGNED,
    begin_dots,
    code_parts,
    dot,
    dots_before_overflow,
    end_dots,
    pair_dots,
    pair_quads,
    unpair,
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
def is_centred(code: TileCode) -> bool:
    """Whether `unpack` takes the zero from the codes."""
    return SIGNED and code.bits == 8


@inline
def unpack(tile: BytePtr, supers: BytePtr, into: IntsPtr, is_paired: bool, code: TileCode) -> None:
    """Each part of each quad, ready for `dot`, and then the factors."""
    parts = code_parts(code.bits)
    width = code.bits // parts
    for part in range(parts):
        for quad in range(QUADS):
            codes = bit_field(tile_quad(tile, quad, code), part * width, width, 0)
            into[part * QUADS + quad] = codes ^ splat_int(0x80808080 * is_centred(code))
    if PAIRS and is_paired:
        for pair in range(QUADS // 2):
            even, odd = into[2 * pair], into[2 * pair + 1]
            into[2 * pair], into[2 * pair + 1] = pair_quads(even, odd, 0), pair_quads(even, odd, 1)
    for factor in range(code.scales + code.has_minimum):
        into[parts * QUADS + factor] = float_bits(tile_factor(tile, supers, factor, code))


@inline
def zero_offset(block: BytePtr, scale: int, code: TileCode) -> Ints:
    """What turns a dot product with codes into one with their signed values."""
    return splat_int(
        0 if code.has_minimum or is_centred(code) else as_ints(block + BLOCK)[1 + scale]
    )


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
def add_paired_dots(
    exact: IntsPtr, height: int, tile: IntsPtr, first: int, count: int, x: BytePtr, x_step: int
) -> None:
    """The same, two rows at a time. A last odd one is paired with itself."""
    sums, pairs = int_registers(), (height + 1) // 2
    for n in range(2 * pairs):
        sums[n] = splat_int(0)
    for step in range(count):
        at, side = x + 4 * (first + step - step % 2), step % 2
        for pair in range(pairs):
            upper, lower = at + 2 * pair * x_step, at + min(2 * pair + 1, height - 1) * x_step
            sums[2 * pair + side] = pair_dots(
                sums[2 * pair + side], tile[first + step], upper, lower
            )
    for row in range(height):
        exact[row] = exact[row] + unpair(sums[row - row % 2], sums[row | 1], row % 2)


@inline
def accumulate(
    totals: FloatsPtr,
    height: int,
    tile: IntsPtr,
    x: BytePtr,
    x_step: int,
    is_paired: bool,
    code: TileCode,
) -> None:
    exact, vectors = int_registers(), QUADS * code_parts(code.bits)
    each = vectors // code.scales
    run = min(dots_before_overflow(code.bits), each)
    for scale in range(code.scales):
        for row in range(height):
            exact[row] = splat_int(0) if NARROW else zero_offset(x + row * x_step, scale, code)
        for n in range(each // run):
            if PAIRS and is_paired:
                add_paired_dots(exact, height, tile, scale * each, run, x, x_step)
            else:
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
