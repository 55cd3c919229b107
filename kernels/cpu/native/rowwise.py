"""The kernels that treat each row by itself.

A task is ROW_GRAIN rows, or in an elementwise kernel TASK_COLUMNS of one, so that threads can share
a decode step's single row.
"""

from typing import NamedTuple

from spmd.kernels.cpu.abi import (
    QUANTIZED_BYTES,
    ROW_GRAIN,
    TASK_COLUMNS,
    AddArgs,
    AddSquaresArgs,
    ClearArgs,
    CopyArgs,
    DecayArgs,
    EmbedArgs,
    GatedNormArgs,
    NormArgs,
    QuantizeArgs,
    ScaleArgs,
    SigmoidGateArgs,
    SoftCapArgs,
    SumSquaresArgs,
)
from spmd.kernels.cpu.native.dot import code_parts, zero_point_sums
from spmd.kernels.cpu.native.integer_tile import run_length
from spmd.kernels.cpu.native.tiles import load_floats, tile_factor, tile_quad
from spmd.kernels.formats import BLOCK, LANES, QUADS, FormatConstants
from spmd.kernels.ops import MIN_DECAY
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, LongPtr
from spmd.kernels.runtime.native.language import Floats, inline
from spmd.kernels.runtime.native.memory import as_floats, as_ints
from spmd.kernels.runtime.native.vector import (
    ROUNDER,
    exp,
    float_bits,
    fma,
    if_greater,
    lane,
    lane_sum,
    larger_size,
    largest_size,
    load,
    sigmoid,
    softplus,
    splat,
    splat_int,
    square_root,
    store,
    store_low_bytes,
    to_floats,
)

MIN_PEAK = 1e-30  # so that a block of zeros still has a scale to divide by


class Columns(NamedTuple):
    """What one task of an elementwise kernel covers."""

    row: int
    first: int
    size: int
    at: int  # the index of the first, among all rows


@inline
def task_columns(task: int, width: int) -> Columns:
    row, n = divmod(task, (width + TASK_COLUMNS - 1) // TASK_COLUMNS)
    first = n * TASK_COLUMNS
    return Columns(row, first, min(TASK_COLUMNS, width - first), row * width + first)


@inline
def heads_in(own: Columns, head_width: int) -> range:
    """Returns the heads that start in these columns, counted over all rows."""
    return range(-(-own.at // head_width), -(-(own.at + own.size) // head_width))


@inline
def task_rows(rows: LongPtr, first: int, last: int) -> range:
    return range(first * ROW_GRAIN, min(last * ROW_GRAIN, rows[0]))


@inline
def fill_zeros(out: FloatPtr, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, splat(0.0))


@inline
def copy_floats(x: FloatPtr, out: FloatPtr, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, load(x + i))


@inline
def abs_max(x: FloatPtr, width: int) -> float:
    """Returns the largest absolute value, or NaN if any value is NaN."""
    peak = splat(MIN_PEAK)
    for i in range(0, width, LANES):
        peak = larger_size(peak, load(x + i))
    return largest_size(peak)


@inline
def clear(args: ClearArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        fill_zeros(args.out + row * args.width, args.width)


@inline
def copy(args: CopyArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        row, column, size, _ = task_columns(task, args.columns)
        x = args.x + args.sources[row] * args.x_width + column
        copy_floats(x, args.out + row * args.out_width + column, size)


@inline
def tile_column(tile: BytePtr, supers: BytePtr, column: int, format: FormatConstants) -> Floats:
    if format.float_type:
        return load_floats(tile, column * LANES, format.float_type)
    codes = (tile_quad(tile, column // 4, format) >> (column % 4 * 8)) & splat_int(0xFF)
    part = column * format.scales // BLOCK
    scale = tile_factor(tile, supers, part, format)
    if format.has_minimum:
        return to_floats(codes) * scale - tile_factor(tile, supers, format.scales + part, format)
    return to_floats(codes + splat_int(-format.zero)) * scale


@inline
def embed(
    args: EmbedArgs, first: int, last: int, scratch: BytePtr, format: FormatConstants
) -> None:
    blocks = args.width // BLOCK
    for task in range(first, last):
        row, start, size, _ = task_columns(task, args.width)
        token, out = args.tokens[row] - args.first_token, args.out + row * args.width
        if not 0 <= token < args.token_count:
            fill_zeros(out + start, size)
            continue
        strip, row_in_strip = divmod(token, LANES)
        for column in range(start, start + size):
            tile = args.table + (strip * blocks + column // BLOCK) * format.tile_bytes
            supers = args.supers + strip * args.supers_strip_step
            supers += column // (BLOCK * format.super_tiles) * args.supers_column_step
            weights = tile_column(tile, supers, column % BLOCK, format)
            out[column] = lane(weights * splat(args.scale), row_in_strip)


@inline
def add_scaled(x: FloatPtr, addend: FloatPtr, scale: float, width: int) -> None:
    for i in range(0, width, LANES):
        store(x + i, fma(load(addend + i), splat(scale), load(x + i)))


@inline
def add(args: AddArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        own = task_columns(task, args.width)
        add_scaled(args.out + own.at, args.branch + own.at, args.branch_scale, own.size)


@inline
def multiply(x: FloatPtr, factor: Floats, out: FloatPtr, width: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, load(x + i) * factor)


@inline
def scale(args: ScaleArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        own = task_columns(task, args.width)
        multiply(args.x + own.at, splat(args.weight[0]), args.x + own.at, own.size)


@inline
def soft_cap(args: SoftCapArgs, first: int, last: int, scratch: BytePtr) -> None:
    """tanh(x) is 2 * sigmoid(2 * x) - 1."""
    cap = splat(args.cap)
    for task in range(first, last):
        own = task_columns(task, args.width)
        for i in range(own.at, own.at + own.size, LANES):
            share = sigmoid(load(args.x + i) * (splat(2.0) / cap))
            store(args.x + i, (share + share - splat(1.0)) * cap)


@inline
def squares_of(x: FloatPtr, width: int) -> float:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        squares = fma(load(x + i), load(x + i), squares)
    return lane_sum(squares)


@inline
def scale_by_rms(
    x: FloatPtr,
    weight: FloatPtr,
    out: FloatPtr,
    width: int,
    mean: Floats,
    epsilon: float,
    gain: float,
) -> None:
    factor = splat(gain) / square_root(mean + splat(epsilon))
    for i in range(0, width, LANES):
        store(out + i, load(x + i) * factor * load(weight + i))


@inline
def normalise(x: FloatPtr, weight: FloatPtr, width: int, size: int, epsilon: float) -> None:
    """RMS norm in place. `size` is the width without its padding."""
    scale_by_rms(x, weight, x, width, splat(squares_of(x, width)) / splat(size), epsilon, 1.0)


@inline
def add_squares(args: AddSquaresArgs, first: int, last: int, scratch: BytePtr) -> None:
    """The part of an AddNorm that needs the whole row."""
    for row in task_rows(args.rows, first, last):
        x = args.residual + row * args.width
        if args.branch_scale != 0:
            add_scaled(x, args.branch + row * args.width, args.branch_scale, args.width)
        args.squares[row] = squares_of(x, args.width)


@inline
def sum_squares(args: SumSquaresArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        for run in range(args.runs):
            x = args.x + row * args.x_width + run * args.run_width
            args.out[row * args.width + run] = squares_of(x, args.run_width)


@inline
def norm(args: NormArgs, first: int, last: int, scratch: BytePtr) -> None:
    """An RMS norm whose squares are summed already."""
    for task in range(first, last):
        own, squares = task_columns(task, args.width), splat(0.0)
        for column in range(args.columns):
            squares = squares + splat(args.squares[own.row * args.squares_width + column])
        x, weight, out = args.x + own.at, args.weight + own.first, args.out + own.at
        scale_by_rms(x, weight, out, own.size, squares / splat(args.size), args.epsilon, args.gain)


@inline
def sigmoid_gate(args: SigmoidGateArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        own = task_columns(task, args.width)
        x, gates = args.x + own.row * args.width, args.gate + own.row * args.gate_width
        of_row = sigmoid(splat(gates[0]))
        for i in range(own.first, own.first + own.size, LANES):
            store(x + i, load(x + i) * (of_row if args.is_per_row else sigmoid(load(gates + i))))


@inline
def gated_norm(args: GatedNormArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        for head in heads_in(task_columns(task, args.width), args.head_width):
            x, gates = args.x + head * args.head_width, args.gate + head * args.head_width
            normalise(x, args.weight, args.head_width, args.size, args.epsilon)
            for i in range(0, args.head_width if args.has_gate else 0, LANES):
                store(x + i, load(x + i) * load(gates + i) * sigmoid(load(gates + i)))


@inline
def decay(args: DecayArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        for i in range(0, args.width, LANES):
            x = args.x + row * args.width + i
            factor = exp(load(args.rate + i) * softplus(load(x) + load(args.bias + i)))
            store(x, if_greater(splat(MIN_DECAY), factor, splat(0.0), factor))


@inline
def quantize_blocks(args: QuantizeArgs, first: int, last: int, scratch: BytePtr) -> None:
    """Quantises activations to int8 for the integer matmul. See `abi.QUANTIZED_BYTES`."""
    rounder = splat(ROUNDER)
    # If codes are multiplied in parts, the zero point is taken from the top part.
    low_bits = args.bits - args.bits // code_parts(args.bits)
    zero, run = args.zero >> low_bits, run_length(args.bits, True, args.scales)
    for task in range(first, last):
        own = task_columns(task, args.width)
        for block in range(own.at // BLOCK, (own.at + own.size) // BLOCK):
            low, high = load(args.x + block * BLOCK), load(args.x + block * BLOCK + LANES)
            # A NaN would be lost as an integer, so the scale takes it along.
            peak = largest_size(larger_size(larger_size(low, high), splat(MIN_PEAK)))
            scale = splat(peak) / splat(127.0)
            low, high = low / scale + rounder, high / scale + rounder
            out = args.out + block * QUANTIZED_BYTES
            store_low_bytes(out, float_bits(low))
            store_low_bytes(out + LANES, float_bits(high))
            as_floats(out + BLOCK)[0] = lane(scale, 0)
            low, high = low - rounder, high - rounder
            if args.bits == 0 and args.scales > 1:
                as_floats(out + BLOCK)[1] = -lane_sum(low) * lane(scale, 0)
                as_floats(out + BLOCK)[2] = -lane_sum(high) * lane(scale, 0)
            elif args.bits == 0:
                as_floats(out + BLOCK)[1] = -lane_sum(low + high) * lane(scale, 0)
            elif run == QUADS:
                as_ints(out + BLOCK)[1] = zero_point_sums(low + high, zero)
            else:
                as_ints(out + BLOCK)[1] = zero_point_sums(low, zero)
                as_ints(out + BLOCK)[2] = zero_point_sums(high, zero)
