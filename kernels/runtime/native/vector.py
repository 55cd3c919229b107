"""The vector layer: 16 lanes on every processor, which LLVM splits into real registers.

Every function gives the same bits on every instruction set that has a fused multiply-add.
"""
# mypy: disable-error-code="no-any-return"

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, HalfPtr, Pointer
from spmd.kernels.runtime.native.language import (
    NUMBA_TYPES,
    Builder,
    Floats,
    Ints,
    Value,
    call,
    define,
    inline,
    instruction,
)
from spmd.kernels.runtime.native.target import ISA

I32 = ir.IntType(32)
FLOATS, INTS = NUMBA_TYPES[Floats].llvm, NUMBA_TYPES[Ints].llvm
OCTETS, SHORTS, HALVES = (
    ir.VectorType(lane, LANES) for lane in (ir.IntType(8), ir.IntType(16), ir.HalfType())
)
ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in the low bits


def _operator(function: Any, vector: type, right: type, opcode: str) -> None:
    left_type, right_type = NUMBA_TYPES[vector], NUMBA_TYPES[right]

    def emit(context: Any, b: Builder, signature: Any, args: Any) -> Value:
        other = _spread(b, b.trunc(args[1], I32)) if right is int else args[1]
        return getattr(b, opcode)(args[0], other)

    def typer(left: Any, _: Any) -> Any:
        return left_type(left_type, right_type) if left == left_type else None

    define(function, typer, emit, left_type, types.Any)


_operator(operator.add, Floats, Floats, "fadd")
_operator(operator.sub, Floats, Floats, "fsub")
_operator(operator.mul, Floats, Floats, "fmul")
_operator(operator.truediv, Floats, Floats, "fdiv")
_operator(operator.add, Ints, Ints, "add")
_operator(operator.sub, Ints, Ints, "sub")
_operator(operator.and_, Ints, Ints, "and_")
_operator(operator.or_, Ints, Ints, "or_")
_operator(operator.xor, Ints, Ints, "xor")
_operator(operator.lshift, Ints, int, "shl")
_operator(operator.rshift, Ints, int, "lshr")


def lanes_of(b: Builder, vector: Value, lanes: Sequence[int], second: Value = None) -> Value:
    """The given lanes of a vector, or of two vectors end to end."""
    picks = ir.VectorType(I32, len(lanes))(list(lanes))
    return b.shuffle_vector(vector, vector if second is None else second, picks)


def by_registers(b: Builder, lanes: int, emit: Callable[..., Value], *operands: Value) -> Value:
    """Applies `emit` to each register of so many lanes of the operands, and joins the results."""
    parts = (range(first, first + lanes) for first in range(0, LANES, lanes))
    results = [emit(*(lanes_of(b, x, part) for x in operands)) for part in parts]
    while len(results) > 1:
        low, high, *rest = results
        results = [*rest, lanes_of(b, low, range(2 * low.type.count), high)]
    return results[0]


def _spread(b: Builder, scalar: Value) -> Value:
    first = b.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return b.shuffle_vector(first, first, INTS(None))


def _read(b: Builder, address: Value, kind: Any) -> Value:
    return b.load(b.bitcast(address, kind.as_pointer()), align=1)


def _write(b: Builder, address: Value, value: Value) -> None:
    b.store(value, b.bitcast(address, value.type.as_pointer()), align=1)


@instruction
def splat(b: Builder, value: float) -> Floats:
    return _spread(b, value)


@instruction
def splat_int(b: Builder, value: int) -> Ints:
    return _spread(b, b.trunc(value, I32))


@instruction
def load(b: Builder, address: FloatPtr) -> Floats:
    return _read(b, address, FLOATS)


@instruction
def store(b: Builder, address: FloatPtr, value: Floats) -> None:
    _write(b, address, value)


@instruction
def load_ints(b: Builder, address: Pointer[Any]) -> Ints:
    return _read(b, address, INTS)


@instruction
def load_bytes(b: Builder, address: BytePtr) -> Ints:
    return b.zext(_read(b, address, OCTETS), INTS)


@instruction
def load_signed_bytes(b: Builder, address: BytePtr) -> Ints:
    return b.sext(_read(b, address, OCTETS), INTS)


@instruction
def store_low_bytes(b: Builder, address: BytePtr, value: Ints) -> None:
    _write(b, address, b.trunc(value, OCTETS))


@instruction
def load_bf16(b: Builder, address: HalfPtr) -> Floats:
    return b.bitcast(b.shl(b.zext(_read(b, address, SHORTS), INTS), INTS(16)), FLOATS)


@instruction
def load_half(b: Builder, address: HalfPtr) -> Floats:
    """Loads f16 values, which must be finite."""
    if ISA.has_fma_and_f16:
        return b.fpext(_read(b, address, HALVES), FLOATS)
    moved = b.shl(b.sext(_read(b, address, SHORTS), INTS), INTS(13))
    return b.fmul(b.bitcast(b.and_(moved, INTS(0x8FFFE000)), FLOATS), FLOATS(2.0**112))


@instruction
def store_half(b: Builder, address: HalfPtr, value: Floats) -> None:
    """Rounds to f16 values that are within its range."""
    if ISA.has_fma_and_f16:
        return _write(b, address, b.fptrunc(value, HALVES))
    # Adding 2**13 times the value's own power of two makes the adder round away 13 bits.
    size = call(b, "llvm.fabs.v16f32", FLOATS, value)
    normal = b.select(b.fcmp_ordered(">", size, FLOATS(2.0**-14)), size, FLOATS(2.0**-14))
    power = b.bitcast(b.and_(b.bitcast(normal, INTS), INTS(0x7F800000)), FLOATS)
    rounder = b.fmul(power, FLOATS(2.0**13))
    rounded = b.fmul(b.fsub(b.fadd(size, rounder), rounder), FLOATS(2.0**-112))
    sign = b.and_(b.lshr(b.bitcast(value, INTS), INTS(16)), INTS(0x8000))
    bits = b.or_(b.lshr(b.bitcast(rounded, INTS), INTS(13)), sign)
    return _write(b, address, b.trunc(bits, SHORTS))


@instruction
def fma(b: Builder, x: Floats, y: Floats, z: Floats) -> Floats:
    """x * y + z"""
    if ISA.has_fma_and_f16:
        return call(b, "llvm.fma.v16f32", FLOATS, x, y, z)
    return b.fadd(b.fmul(x, y), z)


def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@instruction
def maximum(b: Builder, x: Floats, y: Floats) -> Floats:
    return _larger(b, x, y)


@instruction
def minimum(b: Builder, x: Floats, y: Floats) -> Floats:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


@instruction
def absolute(b: Builder, x: Floats) -> Floats:
    return call(b, "llvm.fabs.v16f32", FLOATS, x)


@instruction
def square_root(b: Builder, x: Floats) -> Floats:
    return call(b, "llvm.sqrt.v16f32", FLOATS, x)


@instruction
def if_greater(b: Builder, x: Floats, y: Floats, then: Floats, otherwise: Floats) -> Floats:
    return b.select(b.fcmp_ordered(">", x, y), then, otherwise)


@instruction
def lanes_between(b: Builder, first: int, last: int, x: Floats, rest: Floats) -> Floats:
    """x in lanes `first` up to `last`, and `rest` in the others."""
    numbers = INTS(list(range(LANES)))
    low, high = (_spread(b, b.trunc(bound, I32)) for bound in (first, last))
    inside = b.and_(b.icmp_signed(">=", numbers, low), b.icmp_signed("<", numbers, high))
    return b.select(inside, x, rest)


@instruction
def lane(b: Builder, x: Floats, index: int) -> float:
    return b.extract_element(x, index)


@instruction
def to_floats(b: Builder, x: Ints) -> Floats:
    return b.sitofp(x, FLOATS)


@instruction
def float_bits(b: Builder, x: Floats) -> Ints:
    return b.bitcast(x, INTS)


@instruction
def from_bits(b: Builder, x: Ints) -> Floats:
    return b.bitcast(x, FLOATS)


def _fold(b: Builder, x: Value, combine: Any) -> Value:
    """Reduces the lanes in a fixed order: upper half onto lower half."""
    while (half := x.type.count // 2) > 0:
        x = combine(lanes_of(b, x, range(half)), lanes_of(b, x, range(half, 2 * half)))
    return b.extract_element(x, I32(0))


@instruction
def lane_sum(b: Builder, x: Floats) -> float:
    return _fold(b, x, b.fadd)


@instruction
def lane_max(b: Builder, x: Floats) -> float:
    return _fold(b, x, lambda low, high: _larger(b, low, high))


def _larger_bits(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.icmp_signed(">", x, y), x, y)


@instruction
def larger_size(b: Builder, x: Floats, y: Floats) -> Floats:
    """The larger absolute value. Comparing the bits makes a NaN the largest, so it is not lost."""
    sizes = (b.and_(b.bitcast(each, INTS), INTS(0x7FFFFFFF)) for each in (x, y))
    return b.bitcast(_larger_bits(b, *sizes), FLOATS)


@instruction
def largest_size(b: Builder, sizes: Floats) -> float:
    """The largest lane of what `larger_size` gave. Any NaN becomes the usual one."""
    bits = _fold(b, b.bitcast(sizes, INTS), lambda low, high: _larger_bits(b, low, high))
    nan = I32(0x7FC00000)
    return b.bitcast(b.select(b.icmp_signed(">", bits, nan), nan, bits), ir.FloatType())


@inline
def nan_unless_finite(x: Floats) -> Floats:
    """Zero in the finite lanes, and NaN in the others."""
    return x - x


@inline
def clamp(x: Floats, limit: float) -> Floats:
    """A NaN becomes `limit`."""
    return maximum(minimum(x, splat(limit)), splat(-limit))


@inline
def power_of_two(exponent: Ints) -> Floats:
    """Only the low 9 bits of the exponent count."""
    return from_bits((exponent + splat_int(127)) << 23)


@inline
def exp(x: Floats) -> Floats:
    """Within 4e-7 of e**x for x up to 80 in size, and flat beyond, so it never goes subnormal."""
    x = maximum(splat(-80.0), minimum(splat(80.0), x))  # in this order, a NaN stays
    shifted = fma(x, splat(1.4426950408889634), splat(ROUNDER))
    twos = shifted - splat(ROUNDER)
    rest = fma(twos, splat(2.12194440e-4), fma(twos, splat(-0.693359375), x))  # ln 2, in two parts
    series = splat(1 / 720)
    series = fma(series, rest, splat(1 / 120))
    series = fma(series, rest, splat(1 / 24))
    series = fma(series, rest, splat(1 / 6))
    series = fma(series, rest, splat(1 / 2))
    series = fma(series, rest, splat(1.0))
    series = fma(series, rest, splat(1.0))
    return series * power_of_two(float_bits(shifted))


@inline
def sigmoid(x: Floats) -> Floats:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@inline
def _plus_log1p(x: Floats, t: Floats) -> Floats:
    """x + log(1 + t), for t from 0 to 1."""
    ratio = t / (splat(2.0) + t)  # log(1 + t) = 2 atanh(ratio), whose series converges fast
    series = splat(0.0)
    for term in range(7):
        series = fma(series, ratio * ratio, splat(2 / (13 - 2 * term)))
    return fma(series, ratio, x)


@inline
def softplus(x: Floats) -> Floats:
    """log(1 + e**x), as max(x, 0) + log(1 + e**-|x|)."""
    return _plus_log1p(maximum(x, splat(0.0)), exp(splat(0.0) - absolute(x)))


@inline
def log(x: Floats) -> Floats:
    """For a positive, normal x."""
    twos = (float_bits(x) >> 23) - splat_int(127)
    rest = from_bits(float_bits(x) - (twos << 23)) - splat(1.0)
    return _plus_log1p(to_floats(twos) * splat(0.6931471805599453), rest)
