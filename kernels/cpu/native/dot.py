"""Integer dot products: the one place where instruction sets really differ.

Each lane multiplies four unsigned weight codes by four signed activations. A kernel calls
`begin_dots`, then `dot` a limited number of times, then `end_dots`; the result is exact.
"""
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable

from llvmlite import ir

from spmd.kernels.cpu.abi import BytePtr
from spmd.kernels.cpu.native.language import Builder, Ints, Value, call, inline, instruction
from spmd.kernels.cpu.native.target import ISA
from spmd.kernels.cpu.native.vector import I32, INTS, lanes_of
from spmd.kernels.formats import LANES

# Sums in 16 bits are twice as fast as widening each product, but have little headroom.
NARROW = ISA.dot in ("vpmaddubsw", "smlal")
SIGNED = ISA.dot == "sdot"  # whether codes must fit a signed byte
PAIRS = "i8mm" in ISA.features  # whether two rows can be multiplied at once
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


@inline
def code_parts(bits: int) -> int:
    """How many pieces a code is multiplied in: 8 bits would overflow narrow sums at once."""
    return 2 if NARROW and bits == 8 else 1


@inline
def dots_before_overflow(bits: int) -> int:
    """How many of a tile's 8 quads may be summed between `begin_dots` and `end_dots`."""
    return 128 >> (bits // code_parts(bits)) if NARROW else 8


def _by_halves(b: Builder, assembly: str, *operands: Value) -> Value:
    """Runs AVX2 code on both halves of its operands: $0 is the result, and $1 is spare.

    As assembly with side effects it stays in program order. Left free, LLVM works through one
    row at a time and spills the weights that the rows were meant to share.
    """
    half = ir.VectorType(I32, LANES // 2)
    kind = ir.FunctionType(ir.LiteralStructType([half, half]), [half] * len(operands))
    constraints = "=x,=&x" + ",x" * len(operands)
    low, high = (
        b.extract_value(
            b.asm(kind, assembly, constraints, [lanes_of(b, x, part) for x in operands], True), 0
        )
        for part in (range(LANES // 2), range(LANES // 2, LANES))
    )
    return lanes_of(b, low, range(LANES), high)


def _by_registers(b: Builder, intrinsic: str, lanes: int, sums: Value, *factors: Value) -> Value:
    """Runs an intrinsic of (sums, bytes, bytes) on each register of so many lanes."""
    octets, results = ir.VectorType(ir.IntType(8), 4 * lanes), []
    for part in (range(first, first + lanes) for first in range(0, LANES, lanes)):
        own, *operands = (lanes_of(b, x, part) for x in (sums, *factors))
        results.append(call(b, intrinsic, own.type, own, *(b.bitcast(x, octets) for x in operands)))
    while len(results) > 1:
        low, high, *rest = results
        results = [*rest, lanes_of(b, low, range(2 * low.type.count), high)]
    return results[0]


def _wide_dot(b: Builder, sums: Value, codes: Value, activations: Value) -> Value:
    if ISA.dot == "plain":
        return b.add(sums, _plain_dot(b, b.bitcast(codes, SHORTS), b.bitcast(activations, SHORTS)))
    if ISA.dot == "sdot":
        return _by_registers(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, sums, codes, activations)
    lanes = LANES if "avx512vnni" in ISA.features else LANES // 2
    intrinsic = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return _by_registers(b, intrinsic, lanes, sums, codes, activations)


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
def begin_dots(b: Builder, exact: Ints, codes: Ints, activations: Ints) -> Ints:
    if ISA.dot == "smlal":
        return _long_dot(b, INTS(0), codes, activations)
    if NARROW:
        return _by_halves(b, "vpmaddubsw $3, $2, $0", codes, activations)
    return _wide_dot(b, exact, codes, activations)


@instruction
def dot(b: Builder, sums: Ints, codes: Ints, activations: Ints) -> Ints:
    if ISA.dot == "smlal":
        return _long_dot(b, sums, codes, activations)
    if NARROW:
        return _by_halves(b, "vpmaddubsw $4, $3, $1; vpaddw $1, $2, $0", sums, codes, activations)
    return _wide_dot(b, sums, codes, activations)


@instruction
def end_dots(b: Builder, exact: Ints, sums: Ints, part: int) -> Ints:
    """`exact` plus the dots since `begin_dots`, which were of the given part of the codes."""
    if not NARROW:
        return sums
    first = b.icmp_signed("==", part, ir.IntType(64)(0))
    if ISA.dot == "smlal":
        wide = b.sext(b.bitcast(sums, SHORTS), ir.VectorType(I32, 2 * LANES))
        total = b.add(*(lanes_of(b, wide, range(n, 2 * LANES, 2)) for n in range(2)))
        return b.add(exact, b.shl(total, b.select(first, INTS(0), INTS(4))))
    worth = b.select(first, INTS(0x0001_0001), INTS(0x0010_0010))
    return b.add(exact, _by_halves(b, "vpmaddwd $3, $2, $0", sums, worth))


# With PAIRS, a vector holds two quads of each of 8 weight rows: `side` 0 or 1 of the strip.


def _either(
    b: Builder, side: Value, x: Value, y: Value, lanes: Callable[[int], list[int]]
) -> Value:
    first, second = (lanes_of(b, x, lanes(n), y) for n in range(2))
    return b.select(b.trunc(side, ir.IntType(1)), second, first)


@instruction
def pair_quads(b: Builder, even: Ints, odd: Ints, side: int) -> Ints:
    return _either(b, side, even, odd, lambda n: [8 * n + k // 2 + k % 2 * 16 for k in range(16)])


@instruction
def pair_dots(b: Builder, sums: Ints, codes: Ints, first: BytePtr, second: BytePtr) -> Ints:
    """With two quads of each of two rows. Four lanes are two weight rows by the two rows."""
    if not PAIRS:
        return sums
    two = ir.VectorType(I32, 2)
    x, y = (b.load(b.bitcast(at, two.as_pointer()), align=4) for at in (first, second))
    activations = lanes_of(b, x, [0, 1, 2, 3] * 4, y)
    return _by_registers(b, "llvm.aarch64.neon.smmla.v4i32.v16i8", 4, sums, activations, codes)


@instruction
def unpair(b: Builder, low: Ints, high: Ints, row: int) -> Ints:
    """One row's results, from the sums of both sides."""
    return _either(b, row, low, high, lambda n: [k // 2 * 4 + 2 * n + k % 2 for k in range(16)])
