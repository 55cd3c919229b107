"""One tile of integer weights times a block of int8 activations from each of several rows."""

from spmd.kernels.cpu.abi import TileCode
from spmd.kernels.cpu.native.dot import (
    EMPTY_TALLY,
    PAIRS,
    SIGNED,
    begin_dots,
    code_parts,
    dot,
    dots_before_overflow,
    end_dots,
    pair_dots,
    pair_quads,
    tallied,
    unpair,
    worth_of,
)
from spmd.kernels.cpu.native.tiles import bit_field, tile_factor, tile_quad
from spmd.kernels.formats import BLOCK, LANES, QUADS
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import FloatsPtr, Ints, IntsPtr, inline
from spmd.kernels.runtime.native.memory import as_floats, as_halves, as_ints, int_registers
from spmd.kernels.runtime.native.vector import (
    float_bits,
    fma,
    from_bits,
    load_half,
    load_signed_bytes,
    splat,
    splat_int,
)


@inline
def unpacked_vectors(code: TileCode) -> int:
    return QUADS * code_parts(code.bits) + (3 if code.scales == 2 else 1 + code.has_minimum)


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
    factors = into + parts * QUADS
    if code.scales == 2:  # their super-scale, and then each as an integer
        factors[0] = float_bits(load_half(as_halves(supers)))
        for scale in range(2):
            factors[1 + scale] = worth_of(load_signed_bytes(tile + scale * LANES))
    else:
        for factor in range(1 + code.has_minimum):
            factors[factor] = float_bits(tile_factor(tile, supers, factor, code))


@inline
def run_length(bits: int, has_zero: bool, scales: int) -> int:
    """How many quads are summed together."""
    return min(dots_before_overflow(bits, has_zero), QUADS // scales)


@inline
def start_of_run(block: BytePtr, first: int, run: int, code: TileCode) -> Ints:
    """What turns a dot product with codes into one with their signed values."""
    is_top = first // QUADS == code_parts(code.bits) - 1
    has_zero = is_top and not (code.has_minimum or is_centred(code))
    return splat_int(as_ints(block + BLOCK)[1 + first % QUADS // run] if has_zero else 0)


@inline
def add_dots(
    sums: IntsPtr, height: int, tile: IntsPtr, first: int, count: int, x: BytePtr, x_step: int
) -> None:
    """Adds `count` of the unpacked vectors, times the activations in their columns."""
    for step in range(count):
        codes = tile[first + step]
        for row in range(height):
            activations = splat_int(as_ints(x + row * x_step)[(first + step) % QUADS])
            if step == 0:
                sums[row] = begin_dots(sums[row], codes, activations)
            else:
                sums[row] = dot(sums[row], codes, activations)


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
    sums, tallies, vectors = int_registers(), int_registers(), QUADS * code_parts(code.bits)
    run, factors = run_length(code.bits, not code.has_minimum, code.scales), tile + vectors
    for row in range(height):
        tallies[row] = splat_int(EMPTY_TALLY)
    for n in range(vectors // run):
        for row in range(height):
            sums[row] = start_of_run(x + row * x_step, n * run, run, code)
        if PAIRS and is_paired:
            add_paired_dots(sums, height, tile, n * run, run, x, x_step)
        else:
            add_dots(sums, height, tile, n * run, run, x, x_step)
        worth = (
            factors[1 + n] if code.scales == 2 else worth_of(splat_int(1 << n * run // QUADS * 4))
        )
        for row in range(height):
            tallies[row] = end_dots(tallies[row], sums[row], worth)
    for row in range(height):
        block = as_floats(x + row * x_step + BLOCK)
        factor = from_bits(factors[0]) * splat(block[0])
        totals[row] = fma(tallied(tallies[row]), factor, totals[row])
        if code.has_minimum:
            totals[row] = fma(from_bits(factors[1]), splat(block[1]), totals[row])
