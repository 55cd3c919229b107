"""Integer dot products: the one place where instruction sets really differ.

Each lane multiplies four unsigned weight codes by four signed activations. A kernel calls
`begin_dots`, then `dot` a limited number of times, then `end_dots`, which adds them to the tile's
accumulator. That accumulator is exact.
"""
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable

from llvmlite import ir

from spmd.kernels.formats import LANES, QUADS
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import (
    Builder,
    Floats,
    Ints,
    Value,
    call,
    inline,
    instruction,
)
from spmd.kernels.runtime.native.target import ISA
from spmd.kernels.runtime.native.vector import (
    FLOATS,
    I32,
    INTS,
    by_registers,
    float_bits,
    fma,
    from_bits,
    lane_sum,
    lanes_of,
    splat_int,
    to_floats,
)

# Sums in 16 bits are twice as fast as widening each product, but have little headroom.
NARROW = ISA.dot in ("vpmaddubsw", "smlal")
SIGNED = ISA.dot == "sdot"  # whether codes must fit a signed byte
PAIRS = "i8mm" in ISA.features  # whether two rows can be multiplied at once
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


@inline
def code_parts(bits: int) -> int:
    """Returns how many parts a code is multiplied in. 8 bits would overflow 16-bit sums."""
    return 2 if NARROW and bits == 8 else 1


@inline
def dots_before_overflow(bits: int, has_zero: bool) -> int:
    """Returns how many of a tile's quads may be summed between `begin_dots` and `end_dots`."""
    if not NARROW:
        return QUADS
    # Each quad adds two products of a code and an int8 to a 16-bit sum, so that sum is safe while
    # the quads times the codes' magnitude is at most 128. A zero point halves the magnitude. Such
    # a sum may wrap around on the way, but ends in range.
    part_bits = bits // code_parts(bits)
    headroom = 256 if has_zero else 128
    return min(headroom >> part_bits, QUADS)


def _by_halves(b: Builder, mnemonic: str, x: Value, y: Value) -> Value:
    """Runs an AVX2 instruction on both halves of its operands.

    As assembly with side effects it stays in program order. Left free, LLVM works through one
    row at a time and spills the weights that the rows were meant to share.
    """
    half = ir.VectorType(I32, LANES // 2)
    assembly = ir.FunctionType(half, [half, half]), f"{mnemonic} $2, $1, $0", "=x,x,x"
    low, high = (
        b.asm(*assembly, [lanes_of(b, x, part), lanes_of(b, y, part)], True)
        for part in (range(LANES // 2), range(LANES // 2, LANES))
    )
    return lanes_of(b, low, range(LANES), high)


def _dot_intrinsic(b: Builder, intrinsic: str, lanes: int, sums: Value, *factors: Value) -> Value:
    """Runs an intrinsic of (sums, bytes, bytes) on each register of so many lanes."""
    octets = ir.VectorType(ir.IntType(8), 4 * lanes)

    def multiply(own: Value, *operands: Value) -> Value:
        return call(b, intrinsic, own.type, own, *(b.bitcast(x, octets) for x in operands))

    return by_registers(b, lanes, multiply, sums, *factors)


def _wide_dot(b: Builder, sums: Value, codes: Value, activations: Value) -> Value:
    if ISA.dot == "plain":
        return b.add(sums, _plain_dot(b, b.bitcast(codes, SHORTS), b.bitcast(activations, SHORTS)))
    if ISA.dot == "sdot":
        return _dot_intrinsic(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, sums, codes, activations)
    lanes = LANES if "avx512vnni" in ISA.features else LANES // 2
    intrinsic = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return _dot_intrinsic(b, intrinsic, lanes, sums, codes, activations)


def _long_dot(b: Builder, sums: Value, codes: Value, activations: Value) -> Value:
    """Each lane's first two bytes and then its last two, as NEON's widening multiply-adds."""
    sums, pairs = b.bitcast(sums, SHORTS), ir.VectorType(ir.IntType(8), 2 * LANES)
    for half in (range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)):
        factors = (lanes_of(b, b.bitcast(x, SHORTS), half) for x in (codes, activations))
        sums = b.add(sums, b.mul(*(b.sext(b.bitcast(x, pairs), SHORTS) for x in factors)))
    return b.bitcast(sums, INTS)


def _plain_dot(b: Builder, codes: Value, activations: Value) -> Value:
    """Even bytes and odd bytes as 16-bit lanes, in the shape that LLVM maps to multiply-adds."""
    eight, wide = SHORTS(8), ir.VectorType(I32, 32)
    even = b.and_(codes, SHORTS(0xFF)), b.ashr(b.shl(activations, eight), eight)
    odd = b.lshr(codes, eight), b.ashr(activations, eight)
    products = [b.mul(b.sext(x, wide), b.sext(y, wide)) for x, y in (even, odd)]
    pairs = [
        b.add(lanes_of(b, p, range(0, 32, 2)), lanes_of(b, p, range(1, 32, 2))) for p in products
    ]
    return b.add(*pairs)


@instruction
def _in_low_sums(b: Builder, activations: Floats) -> Floats:
    """Keeps the activations whose products go into the lower of a lane's two 16-bit sums."""
    apart = 1 if ISA.dot == "smlal" else 2
    return b.fmul(activations, FLOATS([1 - n // apart % 2 for n in range(LANES)]))


@inline
def zero_point_sums(activations: Floats, zero: int) -> int:
    """Returns a lane of sums to start from, so that each code counts as `code - zero`."""
    whole = -zero * int(lane_sum(activations))
    low = -zero * int(lane_sum(_in_low_sums(activations)))
    high = whole - low
    return (high << 16) | (low & 0xFFFF) if NARROW else whole


@instruction
def begin_dots(b: Builder, start: Ints, codes: Ints, activations: Ints) -> Ints:
    if ISA.dot == "smlal":
        return _long_dot(b, start, codes, activations)
    if NARROW:  # not as assembly, so that a start of 0 costs nothing
        products = _by_halves(b, "vpmaddubsw", codes, activations)
        return b.bitcast(b.add(b.bitcast(start, SHORTS), b.bitcast(products, SHORTS)), INTS)
    return _wide_dot(b, start, codes, activations)


@instruction
def dot(b: Builder, sums: Ints, codes: Ints, activations: Ints) -> Ints:
    if ISA.dot == "smlal":
        return _long_dot(b, sums, codes, activations)
    if NARROW:
        return _by_halves(b, "vpaddw", sums, _by_halves(b, "vpmaddubsw", codes, activations))
    return _wide_dot(b, sums, codes, activations)


@instruction
def _widen(b: Builder, sums: Ints, multiplier: Ints) -> Ints:
    if ISA.dot == "vpmaddubsw":
        return _by_halves(b, "vpmaddwd", sums, multiplier)
    wide = b.sext(b.bitcast(sums, SHORTS), ir.VectorType(I32, 2 * LANES))
    total = b.add(*(lanes_of(b, wide, range(n, 2 * LANES, 2)) for n in range(2)))
    return b.mul(total, b.ashr(multiplier, INTS(16)))


# Widening multiplies at no cost, so 16-bit sums are accumulated as integers, unless their
# multipliers are not whole. Others are accumulated as floats, which multiply faster. With whole
# multipliers both stay below 2**24, and so are exact.


@inline
def empty_accumulator(is_whole: bool) -> Ints:
    return splat_int(0 if NARROW and is_whole else 0x80000000)  # adding -0.0 is free


@inline
def as_multiplier(times: Ints) -> Ints:
    """Returns small integers in the form that `end_dots` multiplies by."""
    if NARROW:
        return (times << 16) | (times & splat_int(0xFFFF))
    return float_bits(to_floats(times))


@inline
def end_dots(accumulator: Ints, sums: Ints, multiplier: Ints, is_whole: bool) -> Ints:
    """A multiplier that is not whole comes as the bits of a float."""
    if NARROW and is_whole:
        return accumulator + _widen(sums, multiplier)
    wide = _widen(sums, as_multiplier(splat_int(1))) if NARROW else sums
    return float_bits(fma(to_floats(wide), from_bits(multiplier), from_bits(accumulator)))


@inline
def accumulated(accumulator: Ints, is_whole: bool) -> Floats:
    return to_floats(accumulator) if NARROW and is_whole else from_bits(accumulator)


# With PAIRS, a vector holds two quads of each of 8 weight rows: `side` 0 or 1 of the strip.


def _select_lanes(
    b: Builder, side: Value, x: Value, y: Value, lanes: Callable[[int], list[int]]
) -> Value:
    first, second = (lanes_of(b, x, lanes(n), y) for n in range(2))
    return b.select(b.trunc(side, ir.IntType(1)), second, first)


@instruction
def pair_quads(b: Builder, even: Ints, odd: Ints, side: int) -> Ints:
    return _select_lanes(
        b, side, even, odd, lambda n: [8 * n + k // 2 + k % 2 * 16 for k in range(16)]
    )


@instruction
def pair_dots(b: Builder, sums: Ints, codes: Ints, first: BytePtr, second: BytePtr) -> Ints:
    """Multiplies two quads of two activation rows. Four lanes are 2 weight rows by those 2."""
    if not PAIRS:
        return sums
    two = ir.VectorType(I32, 2)
    x, y = (b.load(b.bitcast(at, two.as_pointer()), align=4) for at in (first, second))
    activations = lanes_of(b, x, [0, 1, 2, 3] * 4, y)
    return _dot_intrinsic(b, "llvm.aarch64.neon.smmla.v4i32.v16i8", 4, sums, activations, codes)


@instruction
def unpair(b: Builder, low: Ints, high: Ints, row: int) -> Ints:
    """Returns one activation row's results, from the sums of both sides."""
    return _select_lanes(
        b, row, low, high, lambda n: [k // 2 * 4 + 2 * n + k % 2 for k in range(16)]
    )
