"""Blocks of activations in their wire formats, which `wire.py` describes.

Nothing here fuses a multiply with an add, so every processor gives the same bits.
"""

from spmd.comm.native.abi import F16, F32, Q8, ConvertArgs
from spmd.kernels.cpu.native.rowwise import MIN_PEAK
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import Floats, FloatsPtr, inline
from spmd.kernels.runtime.native.memory import as_floats, as_halves, float_registers
from spmd.kernels.runtime.native.vector import (
    ROUNDER,
    absolute,
    float_bits,
    from_bits,
    if_greater,
    lane,
    lane_max,
    larger_size,
    largest_size,
    load,
    load_half,
    load_signed_bytes,
    maximum,
    minimum,
    splat,
    splat_int,
    store,
    store_half,
    store_low_bytes,
    to_floats,
)

DROP_SHIFT = 19  # taking 1 << 19 from a float's bits lowers it by a sixteenth of an octave


@inline
def largest_below(values: FloatsPtr, vectors: int, limit: Floats) -> Floats:
    largest = splat(MIN_PEAK)
    for v in range(vectors):
        size = absolute(values[v])
        largest = maximum(largest, if_greater(limit, size, size, largest))
    return splat(lane_max(largest))


@inline
def peak_of(values: FloatsPtr, vectors: int) -> Floats:
    peak = splat(MIN_PEAK)
    for v in range(vectors):
        peak = larger_size(peak, values[v])
    return splat(largest_size(peak))


@inline
def with_sign(size: Floats, of: Floats) -> Floats:
    return from_bits(float_bits(size) | float_bits(of) & splat_int(-(1 << 31)))


@inline
def q8_trailer(peak: Floats, second: Floats) -> Floats:
    """The peak rounded up to 24 bits, then how far below it the range of the others ends."""
    high = float_bits(peak) + splat_int(0xFF) & splat_int(~0xFF)
    drop = minimum(to_floats(high - float_bits(second) >> DROP_SHIFT), splat(255.0))
    return from_bits(high | float_bits(drop + splat(ROUNDER)) & splat_int(0xFF))


@inline
def peak_and_step(trailer: Floats, kind: int) -> tuple[Floats, Floats]:
    if kind != Q8:
        return trailer, trailer / splat(127.0)
    high, drop = float_bits(trailer) & splat_int(~0xFF), float_bits(trailer) & splat_int(0xFF)
    return from_bits(high), from_bits(high - (drop << DROP_SHIFT)) / splat(126.0)


@inline
def encode(values: FloatsPtr, vectors: int, block: BytePtr, kind: int) -> None:
    if kind == F32:
        for v in range(vectors):
            store(as_floats(block) + v * LANES, values[v])
        return
    peak = peak_of(values, vectors)
    if kind == F16:
        for v in range(vectors):
            store_half(as_halves(block) + v * LANES, values[v] / peak)
        as_floats(block + 2 * vectors * LANES)[0] = lane(peak, 0)
        return
    trailer = q8_trailer(peak, largest_below(values, vectors, peak)) if kind == Q8 else peak
    _, step = peak_and_step(trailer, kind)
    for v in range(vectors):
        x = values[v]
        codes = if_greater(peak, absolute(x), x / step, with_sign(splat(127.0), x))
        store_low_bytes(block + v * LANES, float_bits(codes + splat(ROUNDER)))
    as_floats(block + vectors * LANES)[0] = lane(trailer, 0)


@inline
def decode(block: BytePtr, vectors: int, v: int, kind: int) -> Floats:
    if kind == F32:
        return load(as_floats(block) + v * LANES)
    if kind == F16:
        peak = splat(as_floats(block + 2 * vectors * LANES)[0])
        return load_half(as_halves(block) + v * LANES) * peak
    peak, step = peak_and_step(splat(as_floats(block + vectors * LANES)[0]), kind)
    codes = to_floats(load_signed_bytes(block + v * LANES))
    return if_greater(splat(127.0), absolute(codes), codes * step, with_sign(peak, codes))


@inline
def convert(
    args: ConvertArgs, _: int, __: int, scratch: BytePtr, kind: int, out_kind: int, vectors: int
) -> None:
    """Sums the parts in their order, and writes the sum in another format."""
    sums = float_registers()
    for row in range(args.rows):
        for n in range(args.blocks):
            block = args.parts + row * args.part_row_step + n * args.part_block_step
            for v in range(vectors):
                sums[v] = decode(block, vectors, v, kind)
            for part in range(1, args.part_count):
                for v in range(vectors):
                    sums[v] = sums[v] + decode(block + part * args.part_step, vectors, v, kind)
            out = args.out + row * args.out_row_step + n * args.out_block_step
            encode(sums, vectors, out, out_kind)
