"""What lies between the projections and attention: biases, head norms, rope and the cache."""

from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.abi import BytePtr, FloatPtr, RopeStoreArgs
from spmd.kernels.cpu.native.language import inline
from spmd.kernels.cpu.native.memory import as_halves
from spmd.kernels.cpu.native.rowwise import add_scaled, normalise, task_rows
from spmd.kernels.cpu.native.vector import clamp, load, store, store_half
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
def rope_store(args: RopeStoreArgs, first: int, last: int, scratch: BytePtr) -> None:
    width, rounded = args.head_width, as_halves(scratch)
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
            cached = args.cache + (page * args.cache_heads + head) * 2 * PAGE * width
            prepare_head(args, key, args.key_norm, turns)
            for i in range(0, width, LANES):
                store_half(rounded + i, clamp(load(key + i), LARGEST_HALF))
                store_half(
                    cached + (PAGE + place) * width + i, clamp(load(value + i), LARGEST_HALF)
                )
            for i in range(width):
                cached[i * PAGE + place] = rounded[i]
