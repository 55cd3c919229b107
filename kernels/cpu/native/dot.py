"""Integer dot products: the one place where instruction sets really differ.

Each lane multiplies four unsigned weight codes by four signed activations. A kernel calls
`begin_dots`, then `dot` a limited number of times, then `end_dots`; the result is exact.
"""
# mypy: disable-error-code="no-any-return"

from llvmlite import ir

from spmd.kernels.cpu.native.language import Builder, Ints, Value, call, inline, instruction
from spmd.kernels.cpu.native.target import ISA
from spmd.kernels.cpu.native.vector import I32, INTS, lanes_of
from spmd.kernels.formats import LANES

# AVX2 sums in 16 bits, which is twice as fast as widening each product but has little headroom.
NARROW = ISA.dot == "vpmaddubsw"
OCTETS, SHORTS = ir.VectorType(ir.IntType(8), 64), ir.VectorType(ir.IntType(16), 32)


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


def _wide_dot(b: Builder, sums: Value, codes: Value, activations: Value) -> Value:
    if ISA.dot == "vpdpbusd":
        unsigned, signed = b.bitcast(codes, OCTETS), b.bitcast(activations, OCTETS)
        return call(b, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, unsigned, signed)
    return b.add(sums, _plain_dot(b, b.bitcast(codes, SHORTS), b.bitcast(activations, SHORTS)))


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
    if NARROW:
        return _by_halves(b, "vpmaddubsw $3, $2, $0", codes, activations)
    return _wide_dot(b, exact, codes, activations)


@instruction
def dot(b: Builder, sums: Ints, codes: Ints, activations: Ints) -> Ints:
    if NARROW:
        return _by_halves(b, "vpmaddubsw $4, $3, $1; vpaddw $1, $2, $0", sums, codes, activations)
    return _wide_dot(b, sums, codes, activations)


@instruction
def end_dots(b: Builder, exact: Ints, sums: Ints, part: int) -> Ints:
    """`exact` plus the dots since `begin_dots`, which were of the given part of the codes."""
    if not NARROW:
        return sums
    first = b.icmp_signed("==", part, ir.IntType(64)(0))
    worth = b.select(first, INTS(0x0001_0001), INTS(0x0010_0010))
    return b.add(exact, _by_halves(b, "vpmaddwd $3, $2, $0", sums, worth))
