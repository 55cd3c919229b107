"""What lies between the projections and attention: biases, head norms, rope and the cache."""

from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.abi import BYTE, BytePtr, FloatPtr, RopeStoreArgs
from spmd.kernels.cpu.native.cache_pages import page_at
from spmd.kernels.cpu.native.language import inline
from spmd.kernels.cpu.native.memory import as_halves
from spmd.kernels.cpu.native.rowwise import LEAST_PEAK, add_scaled, normalise, task_rows
from spmd.kernels.cpu.native.tiles import float_bytes
from spmd.kernels.cpu.native.vector import (
    ROUNDER,
    absolute,
    clamp,
    float_bits,
    lane,
    lane_max,
    load,
    maximum,
    splat,
    store,
    store_half,
    store_low_bytes,
)
from spmd.kernels.formats import LANES

LARGEST_HALF = 65504.0


@inline
def prepare_head(args: RopeStoreArgs, head: FloatPtr, norm: FloatPtr, turns: FloatPtr) -> None:
    half = args.head_width // 2
    if args.norm_size:
        normalise(head, norm, head, args.head_width, args.norm_size, args.epsilon, 1.0)
    for i in range(0, half, LANES):
        a, b = load(head + i), load(head + half + i)
        cos, sin = load(turns + i), load(turns + half + i)
        store(head + i, a * cos - b * sin)
        store(head + half + i, b * cos + a * sin)


@inline
def narrow(x: FloatPtr, out: BytePtr, scale_out: FloatPtr, width: int, kind: int) -> None:
    if kind != BYTE:
        for i in range(0, width, LANES):
            store_half(as_halves(out) + i, clamp(load(x + i), LARGEST_HALF))
        return
    peak = splat(LEAST_PEAK)
    for i in range(0, width, LANES):
        peak = maximum(peak, absolute(load(x + i)))
    scale = splat(lane_max(peak)) / splat(127.0)
    for i in range(0, width, LANES):
        store_low_bytes(out + i, float_bits(load(x + i) / scale + splat(ROUNDER)))
    scale_out[0] = lane(scale, 0)


@inline
def rope_store(args: RopeStoreArgs, first: int, last: int, scratch: BytePtr, kind: int) -> None:
    width = args.head_width
    query_width, key_width = args.query_heads * width, args.cache_heads * width
    for row in task_rows(args.rows, first, last):
        queries, turns = args.queries + row * query_width, args.turns + row * width
        keys, values = args.keys + row * key_width, args.values + row * key_width
        if args.has_biases:
            add_scaled(queries, args.query_bias, 1.0, query_width)
            add_scaled(keys, args.key_bias, 1.0, key_width)
            add_scaled(values, args.value_bias, 1.0, key_width)
        for head in range(args.query_heads):
            prepare_head(args, queries + head * width, args.query_norm, turns)
        page, place = divmod(args.slots[row], PAGE)
        for head in range(args.cache_heads):
            key, value = keys + head * width, values + head * width
            held = page_at(args.cache, head * args.cache_pages + page, width, kind)
            prepare_head(args, key, args.key_norm, turns)
            narrow(key, scratch, held.scales + place, width, kind)
            own = held.values + place * width * float_bytes(kind)
            narrow(value, own, held.scales + PAGE + place, width, kind)
            for i in range(width):
                if kind == BYTE:
                    held.keys[i * PAGE + place] = scratch[i]
                else:
                    as_halves(held.keys)[i * PAGE + place] = as_halves(scratch)[i]
