"""The kernels that treat each row by itself. A task is ROW_GRAIN rows."""

from spmd.kernels.cpu.abi import (
    ROUNDED_BYTES,
    ROW_GRAIN,
    AddNormArgs,
    BytePtr,
    ClearArgs,
    CopyArgs,
    EmbedArgs,
    FloatPtr,
    GateArgs,
    LongPtr,
    RoundArgs,
    TileCode,
)
from spmd.kernels.cpu.native.float_matmul import load_weights
from spmd.kernels.cpu.native.language import inline
from spmd.kernels.cpu.native.memory import as_floats, as_halves, as_ints
from spmd.kernels.cpu.native.tiles import tile_quad, tile_scales
from spmd.kernels.cpu.native.vector import (
    ROUNDER,
    absolute,
    exp,
    float_bits,
    fma,
    lane,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    splat_int,
    square_root,
    store,
    store_low_bytes,
    to_floats,
)
from spmd.kernels.formats import BLOCK, LANES


@inline
def task_rows(rows: LongPtr, first: int, last: int) -> range:
    return range(first * ROW_GRAIN, min(last * ROW_GRAIN, rows[0]))


@inline
def fill_zeros(out: FloatPtr, count: int) -> None:
    for i in range(0, count, LANES):
        store(out + i, splat(0.0))


@inline
def clear(args: ClearArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        fill_zeros(args.out + row * args.width, args.width)


@inline
def copy(args: CopyArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        x, out = args.x + args.sources[row] * args.width, args.out + row * args.width
        for i in range(0, args.width, LANES):
            store(out + i, load(x + i))


@inline
def tile_weight(tile: BytePtr, row: int, column: int, code: TileCode) -> float:
    if code.bits == 0:
        return lane(load_weights(as_halves(tile) + column * LANES, code.float_kind), row)
    codes = (tile_quad(tile, column // 4, code) >> column % 4 * 8) & splat_int(0xFF)
    return lane(to_floats(codes + splat_int(-1 << code.bits - 1)) * tile_scales(tile), row)


@inline
def embed(args: EmbedArgs, first: int, last: int, scratch: BytePtr, code: TileCode) -> None:
    blocks = args.width // BLOCK
    for row in task_rows(args.rows, first, last):
        token, out = args.tokens[row] - args.first_token, args.out + row * args.width
        if not 0 <= token < args.token_count:
            fill_zeros(out, args.width)
            continue
        for column in range(args.width):
            tile = args.table + (token // LANES * blocks + column // BLOCK) * code.tile_bytes
            out[column] = tile_weight(tile, token % LANES, column % BLOCK, code)


@inline
def add_norm(args: AddNormArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        start = row * args.width
        squares = splat(0.0)
        for i in range(start, start + args.width, LANES):
            x = load(args.residual + i)
            if args.has_branch:
                x = x + load(args.branch + i)
                store(args.residual + i, x)
            squares = fma(x, x, squares)
        mean = splat(lane_sum(squares)) / splat(args.width)
        factor = splat(1.0) / square_root(mean + splat(args.epsilon))
        for i in range(0, args.width, LANES):
            x = load(args.residual + start + i)
            store(args.out + start + i, x * factor * load(args.weight + i))


@inline
def gate(args: GateArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        for i in range(row * args.width, (row + 1) * args.width, LANES):
            x = load(args.gate + i)
            store(args.up + i, x / (splat(1.0) + exp(splat(0.0) - x)) * load(args.up + i))


@inline
def round_blocks(args: RoundArgs, first: int, last: int, scratch: BytePtr) -> None:
    """Rounds activations to int8 for the integer matmul."""
    blocks, rounder = args.width // BLOCK, splat(ROUNDER)
    for row in task_rows(args.rows, first, last):
        for block in range(row * blocks, (row + 1) * blocks):
            low, high = load(args.x + block * BLOCK), load(args.x + block * BLOCK + LANES)
            peak = lane_max(maximum(maximum(absolute(low), absolute(high)), splat(1e-30)))
            scale = splat(peak) / splat(127.0)
            low, high = low / scale + rounder, high / scale + rounder
            out = args.out + block * ROUNDED_BYTES
            store_low_bytes(out, float_bits(low))
            store_low_bytes(out + LANES, float_bits(high))
            as_floats(out + BLOCK)[0] = lane(scale, 0)
            as_ints(out + BLOCK)[1] = -args.zero * int(lane_sum((low - rounder) + (high - rounder)))
