"""One tile of integer weights times a block of int8 activations from each of several rows."""

from spmd.kernels.cpu.native.dot import (
    PAIRS,
    SIGNED,
    accumulated,
    as_multiplier,
    begin_dots,
    code_parts,
    dot,
    dots_before_overflow,
    empty_accumulator,
    end_dots,
    pair_dots,
    pair_quads,
    unpair,
)
from spmd.kernels.cpu.native.tiles import (
    bit_field,
    integer_factor,
    own_factor,
    super_scale,
    tile_factor,
    tile_quad,
)
from spmd.kernels.formats import BLOCK, E4M3, QUADS, FormatConstants
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import FloatsPtr, Ints, IntsPtr, inline
from spmd.kernels.runtime.native.memory import as_floats, as_ints, int_registers
from spmd.kernels.runtime.native.vector import (
    float_bits,
    fma,
    from_bits,
    splat,
    splat_int,
)

Shape = tuple[int, int]  # how many activation rows, and how many tiles of different strips


@inline
def unpacked_vectors(format: FormatConstants) -> int:
    """Returns how many vectors `unpack` writes."""
    factors = 1 + multipliers(format) + format.scales * format.has_minimum
    return QUADS * code_parts(format.bits) + factors


@inline
def multipliers(format: FormatConstants) -> int:
    """With several scales, each part of each scale's quads has its own."""
    return format.scales * code_parts(format.bits) if format.scales > 1 else 0


@inline
def is_centred(format: FormatConstants) -> bool:
    """Whether `unpack` subtracts the zero point, so that the codes fit signed bytes."""
    return SIGNED and format.bits == 8


@inline
def unpack(
    tile: BytePtr, supers: BytePtr, into: IntsPtr, is_paired: bool, format: FormatConstants
) -> None:
    """Writes each part of each quad, ready for `dot`, and then the tile's factors.

    Those are a scale for the whole tile, its `multipliers`, and its minimums.
    """
    parts = code_parts(format.bits)
    width = format.bits // parts
    quads = int_registers()
    for quad in range(QUADS):  # before any store, so that quads can share their loads and lookups
        quads[quad] = tile_quad(tile, quad, format)
    for part in range(parts):
        for quad in range(QUADS):
            codes = quads[quad] if parts == 1 else bit_field(quads[quad], part * width, width, 0)
            into[part * QUADS + quad] = codes ^ splat_int(0x80808080 * is_centred(format))
    if PAIRS and is_paired:
        for pair in range(QUADS // 2):
            even, odd = into[2 * pair], into[2 * pair + 1]
            into[2 * pair], into[2 * pair + 1] = pair_quads(even, odd, 0), pair_quads(even, odd, 1)
    factors = into + parts * QUADS
    if format.scales > 1:
        factors[0] = float_bits(super_scale(supers, 0, format, format.grid))
    else:
        factors[0] = float_bits(tile_factor(tile, supers, 0, format))
    for n in range(multipliers(format)):
        part, scale = divmod(n, format.scales)
        if format.factor_type == E4M3:
            factors[1 + n] = float_bits(own_factor(tile, scale, format))
        else:
            own = integer_factor(tile, scale, format, format.grid)
            factors[1 + n] = as_multiplier(own << (4 * part))
    for n in range(format.scales * format.has_minimum):
        minimum = tile_factor(tile, supers, format.scales + n, format)
        factors[1 + multipliers(format) + n] = float_bits(minimum)


@inline
def run_length(bits: int, has_zero: bool, scales: int) -> int:
    """Returns how many quads are summed before their sum is widened and scaled."""
    return min(dots_before_overflow(bits, has_zero), QUADS // scales)


@inline
def start_of_run(block: BytePtr, first: int, run: int, format: FormatConstants) -> Ints:
    """Returns the sums that a run of quads starts from, which subtract the zero point."""
    is_top = first // QUADS == code_parts(format.bits) - 1
    has_zero = is_top and not (format.has_minimum or is_centred(format))
    return splat_int(as_ints(block + BLOCK)[1 + first % QUADS // run] if has_zero else 0)


@inline
def add_dots(
    sums: IntsPtr, shape: Shape, tiles: IntsPtr, run: range, x: BytePtr, x_step: int, size: int
) -> None:
    """Adds a run of each tile's `size` unpacked vectors, times the activations in their columns."""
    height, width = shape
    for step in range(run.stop - run.start):
        for row in range(height):
            activations = splat_int(as_ints(x + row * x_step)[(run.start + step) % QUADS])
            for n in range(width):
                at, codes = n * height + row, tiles[n * size + run.start + step]
                if step == 0:
                    sums[at] = begin_dots(sums[at], codes, activations)
                else:
                    sums[at] = dot(sums[at], codes, activations)


@inline
def add_paired_dots(
    exact: IntsPtr, height: int, tile: IntsPtr, first: int, count: int, x: BytePtr, x_step: int
) -> None:
    """Like `add_dots`, two rows at a time. An odd last row is paired with itself."""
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
    shape: Shape,
    tiles: IntsPtr,
    x: BytePtr,
    x_step: int,
    is_paired: bool,
    format: FormatConstants,
) -> None:
    """Adds unpacked tiles times one quantised block of each row to `totals` [tile, row]."""
    sums, accumulators, vectors = int_registers(), int_registers(), QUADS * code_parts(format.bits)
    run = run_length(format.bits, not format.has_minimum, format.scales)
    (height, width), size = shape, unpacked_vectors(format)
    is_whole = format.factor_type != E4M3
    for at in range(width * height):
        accumulators[at] = empty_accumulator(is_whole)
    for n in range(vectors // run):
        for at in range(width * height):
            sums[at] = start_of_run(x + at % height * x_step, n * run, run, format)
        if PAIRS and is_paired:
            add_paired_dots(sums, height, tiles, n * run, run, x, x_step)
        else:
            add_dots(sums, shape, tiles, range(n * run, (n + 1) * run), x, x_step, size)
        for at in range(width * height):
            if format.scales > 1:
                multiplier = tiles[at // height * size + vectors + 1 + n]
            else:
                part = n * run // QUADS  # the second part of a code is its high 4 bits
                multiplier = as_multiplier(splat_int(1 << (4 * part)))
            accumulators[at] = end_dots(accumulators[at], sums[at], multiplier, is_whole)
    for at in range(width * height):
        block = as_floats(x + at % height * x_step + BLOCK)
        factors = tiles + at // height * size + vectors
        factor = from_bits(factors[0]) * splat(block[0])
        totals[at] = fma(accumulated(accumulators[at], is_whole), factor, totals[at])
        for n in range(format.scales * format.has_minimum):
            minimum = from_bits(factors[1 + multipliers(format) + n])
            totals[at] = fma(minimum, splat(block[1 + n]), totals[at])
