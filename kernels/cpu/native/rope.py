"""What lies between the projections and attention: biases, head norms, rope and the cache."""

from spmd.kernels.backend import MAX_F16, PAGE
from spmd.kernels.cpu.abi import RopeStoreArgs
from spmd.kernels.cpu.native.cache_pages import NOT_FINITE, exponents_at, page_at
from spmd.kernels.cpu.native.rowwise import abs_max, add_scaled, multiply, normalise, squares_of
from spmd.kernels.cpu.native.tiles import float_bytes
from spmd.kernels.formats import INT8, LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_floats, as_halves
from spmd.kernels.runtime.native.vector import (
    ROUNDER,
    clamp,
    float_bits,
    lane,
    load,
    power_of_two,
    splat,
    splat_int,
    square_root,
    store,
    store_half,
    store_low_bytes,
)

LARGEST_FLOAT = 3.4028234663852886e38


@inline
def prepare_head(args: RopeStoreArgs, head: FloatPtr, norm: FloatPtr, rotation: FloatPtr) -> None:
    half = args.head_width // 2
    if args.norm_size:
        normalise(head, norm, args.head_width, args.norm_size, args.epsilon)
    for i in range(0, half, LANES):
        a, b = load(head + i), load(head + half + i)
        cos, sin = load(rotation + i), load(rotation + half + i)
        store(head + i, a * cos - b * sin)
        store(head + half + i, b * cos + a * sin)


@inline
def store_int8(x: FloatPtr, out: BytePtr, scale_out: FloatPtr, width: int) -> None:
    scale = splat(abs_max(x, width)) / splat(127.0)
    for i in range(0, width, LANES):
        store_low_bytes(out + i, float_bits(load(x + i) / scale + splat(ROUNDER)))
    scale_out[0] = lane(scale, 0)


@inline
def store_f16(x: FloatPtr, out: BytePtr, width: int) -> int:
    """Stores x / 2 ** exponent, and returns the least exponent with which that fits f16."""
    peak, exponent = abs_max(x, width), 0
    is_finite = peak <= LARGEST_FLOAT
    while is_finite and peak > MAX_F16:
        peak, exponent = peak / 2, exponent + 1
    factor = power_of_two(splat_int(-exponent))
    for i in range(0, width, LANES):
        store_half(as_halves(out) + i, clamp(load(x + i) * factor, MAX_F16))
    return exponent if is_finite else NOT_FINITE


@inline
def store_exponent(exponents: BytePtr, own: BytePtr, exponent: int) -> None:
    """Stores an exponent. `exponents[0]` says whether any of the layer's has ever been nonzero."""
    if exponent:
        exponents[0] = 1
    if exponents[0]:
        own[0] = exponent


@inline
def prepare_query(args: RopeStoreArgs, row: int, head: int) -> None:
    width, rotation = args.head_width, args.rotations + row * args.rotations_width
    query = args.queries + (row * args.query_heads + head) * width
    if args.has_biases:
        add_scaled(query, args.query_bias + head * width, 1.0, width)
    prepare_head(args, query, args.query_norm, rotation)
    if rotation[width] != 1:
        multiply(query, load(rotation + width), query, width)


@inline
def prepare_value(args: RopeStoreArgs, value: FloatPtr, out: FloatPtr) -> None:
    factor = splat(1.0)
    if args.norms_values:
        mean = splat(squares_of(value, args.head_width)) / splat(args.norm_size)
        factor = factor / square_root(mean + splat(args.epsilon))
    multiply(value, factor, out, args.value_width)


@inline
def store_head(args: RopeStoreArgs, row: int, head: int, scratch: BytePtr, dtype: int) -> None:
    width, (page, offset) = args.head_width, divmod(args.slots[row], PAGE)
    at, index = row * args.cache_heads + head, head * args.cache_pages + page
    key, value = args.keys + at * width, args.values + at * args.value_width
    cached = page_at(args.cache, index, width, args.value_width, dtype)
    if args.has_biases:
        add_scaled(key, args.key_bias + head * width, 1.0, width)
        add_scaled(value, args.value_bias + head * width, 1.0, width)
    # Into other memory, since the key may be the same head.
    given, value = value, as_floats(scratch) + width
    prepare_value(args, given, value)
    prepare_head(args, key, args.key_norm, args.rotations + row * args.rotations_width)
    own = cached.values + offset * args.value_width * float_bytes(dtype)
    if dtype == INT8:
        store_int8(key, scratch, cached.scales + offset, width)
        store_int8(value, own, cached.scales + PAGE + offset, args.value_width)
    else:
        exponents = exponents_at(args.exponents, index) + offset
        store_exponent(args.exponents, exponents, store_f16(key, scratch, width))
        store_exponent(args.exponents, exponents + PAGE, store_f16(value, own, args.value_width))
    for i in range(width):
        if dtype == INT8:
            cached.keys[i * PAGE + offset] = scratch[i]
        else:
            as_halves(cached.keys)[i * PAGE + offset] = as_halves(scratch)[i]


@inline
def rope_store(args: RopeStoreArgs, first: int, last: int, scratch: BytePtr, dtype: int) -> None:
    """A task is one row of one head of the cache, with a share of the query heads.

    Heads come first, as in attention, so that a thread mostly reads what it stored itself.
    """
    queries, heads = args.query_heads, args.cache_heads
    for task in range(first, last):
        head, row = divmod(task, args.rows[0])
        for query in range(head * queries // heads, (head + 1) * queries // heads):
            prepare_query(args, row, query)
        if args.has_keys:
            store_head(args, row, head, scratch, dtype)
