"""Table lookups in every lane, which each instruction set does in its own way."""
# mypy: disable-error-code="no-any-return"

from collections.abc import Callable

from llvmlite import ir

from spmd.kernels.formats import LANES
from spmd.kernels.grid_formats import INDEX_BITS, all_grids
from spmd.kernels.runtime.native.language import Builder, Ints, Value, call, instruction
from spmd.kernels.runtime.native.target import ISA
from spmd.kernels.runtime.native.vector import I32, INTS, by_registers, lanes_of

I8, I16 = ir.IntType(8), ir.IntType(16)
SHORTS = ir.VectorType(I16, 2 * LANES)
# The lanes in a register, and the instruction that picks its bytes from a table of 16.
if "avx512bw" in ISA.features:
    REGISTER_LANES, SHUFFLE = 16, "llvm.x86.avx512.pshuf.b.512"
elif "avx2" in ISA.features:
    REGISTER_LANES, SHUFFLE = 8, "llvm.x86.avx2.pshuf.b"
elif ISA.machine == "x86_64":
    REGISTER_LANES, SHUFFLE = 4, "llvm.x86.ssse3.pshuf.b.128"
else:
    REGISTER_LANES, SHUFFLE = 4, "llvm.aarch64.neon.tbl1.v16i8"


@instruction
def look_up_bytes(b: Builder, codes: Ints, w0: int, w1: int, w2: int, w3: int) -> Ints:
    """Replaces each byte, which is below 16, by that byte of a table of four words."""
    table, octets = ir.VectorType(I32, 4)(None), ir.VectorType(I8, 4 * REGISTER_LANES)
    for n, word in enumerate((w0, w1, w2, w3)):
        table = b.insert_element(table, b.trunc(word, I32), I32(n))
    table = b.bitcast(lanes_of(b, table, [0, 1, 2, 3] * (REGISTER_LANES // 4)), octets)

    def shuffle(own: Value) -> Value:
        return b.bitcast(call(b, SHUFFLE, octets, table, b.bitcast(own, octets)), own.type)

    return by_registers(b, REGISTER_LANES, shuffle, codes)


@instruction
def look_up_entries(b: Builder, first: int, index_bits: int, indexes: Ints) -> Ints:
    """Replaces each half of each lane by that entry of the grid that starts at `first`."""
    grid = b.gep(_grids(b), [I32(0), first])
    if REGISTER_LANES < LANES:
        halves = b.and_(indexes, INTS(0xFFFF)), b.lshr(indexes, INTS(16))
        low, high = (by_registers(b, REGISTER_LANES, _gatherer(b, grid), x) for x in halves)
        return b.or_(b.and_(low, INTS(0xFFFF)), b.shl(high, INTS(16)))
    return b.bitcast(_permute(b, grid, index_bits, b.bitcast(indexes, SHORTS)), INTS)


def _grids(b: Builder) -> Value:
    if "grids" not in b.module.globals:
        entries = all_grids().tolist()
        grids = ir.GlobalVariable(b.module, ir.ArrayType(I16, len(entries)), "grids")
        grids.initializer, grids.align = grids.value_type(entries), 64
        grids.global_constant, grids.linkage = True, "linkonce_odr"
    return b.module.globals["grids"]


def _gatherer(b: Builder, grid: Value) -> Callable[[Value], Value]:
    """The function that it returns leaves rubbish in the upper half of each lane."""

    def gather(indexes: Value) -> Value:
        kind = indexes.type
        if "avx2" in ISA.features:
            start, name = b.bitcast(grid, I8.as_pointer()), "llvm.x86.avx2.gather.d.d.256"
            return call(b, name, kind, kind(0), start, indexes, kind(-1), I8(2))
        found = kind(None)
        for lane in map(I32, range(kind.count)):
            entry = b.load(b.gep(grid, [b.extract_element(indexes, lane)]))
            found = b.insert_element(found, b.zext(entry, I32), lane)
        return found

    return gather


def _permute(b: Builder, grid: Value, index_bits: Value, indexes: Value) -> Value:
    """Looks in every 64 entries, and picks by the high bits. That is far faster than a gather.

    It is written for the largest grid. `index_bits` becomes a constant, and LLVM drops the rest.
    """
    vectors = b.bitcast(grid, SHORTS.as_pointer())

    def among(bits: int, first: int) -> Value:
        if bits == 6:
            low, high = (b.load(b.gep(vectors, [I32(first // 32 + n)]), align=64) for n in (0, 1))
            return call(b, "llvm.x86.avx512.vpermi2var.hi.512", SHORTS, low, indexes, high)
        half = 1 << (bits - 1)
        lower, upper = among(bits - 1, first), among(bits - 1, first + half)
        is_upper = b.icmp_unsigned("!=", b.and_(indexes, SHORTS(half)), SHORTS(0))
        is_needed = b.icmp_signed(">=", index_bits, index_bits.type(bits))
        return b.select(is_needed, b.select(is_upper, upper, lower), lower)

    return among(max(INDEX_BITS.values()), 0)
