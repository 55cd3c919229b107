"""Rotary positions, and attention over the paged f16 cache.

A page holds a head's keys transposed, so that both scoring and mixing are matrix products.
The softmax runs over chunks at fixed positions, so a row's bits do not depend on its span.
"""

from typing import NamedTuple

from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.abi import (
    HALF,
    SCORE_CHUNK,
    AttendArgs,
    BytePtr,
    FloatPtr,
    HalfPtr,
    RopeStoreArgs,
    Span,
)
from spmd.kernels.cpu.native.float_matmul import Product, multiply
from spmd.kernels.cpu.native.language import inline
from spmd.kernels.cpu.native.memory import as_floats, as_halves, reader
from spmd.kernels.cpu.native.rowwise import fill_zeros, task_rows
from spmd.kernels.cpu.native.vector import (
    clamp,
    exp,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_half,
)
from spmd.kernels.formats import LANES

LARGEST_HALF = 65504.0
LOWEST_SCORE = -1e30
SPAN_BYTES = 8 * len(Span._fields)
read_span = reader(Span)


@inline
def rotate(head: FloatPtr, turns: FloatPtr, width: int) -> None:
    half = width // 2
    for i in range(0, half, LANES):
        a, b = load(head + i), load(head + half + i)
        cos, sin = load(turns + i), load(turns + half + i)
        store(head + i, a * cos - b * sin)
        store(head + half + i, b * cos + a * sin)


@inline
def rope_store(args: RopeStoreArgs, first: int, last: int, scratch: BytePtr) -> None:
    width, rounded = args.head_width, as_halves(scratch)
    for row in task_rows(args.rows, first, last):
        turns = args.turns + row * width
        for head in range(args.query_heads):
            rotate(args.queries + (row * args.query_heads + head) * width, turns, width)
        page, place = divmod(args.slots[row], PAGE)
        for head in range(args.cache_heads):
            start = (row * args.cache_heads + head) * width
            keys = args.cache + (page * args.cache_heads + head) * 2 * PAGE * width
            values = keys + (PAGE + place) * width
            rotate(args.keys + start, turns, width)
            for i in range(0, width, LANES):
                store_half(rounded + i, clamp(load(args.keys + start + i), LARGEST_HALF))
                store_half(values + i, clamp(load(args.values + start + i), LARGEST_HALF))
            for i in range(width):
                keys[i * PAGE + place] = rounded[i]


class Softmax(NamedTuple):
    """The running state of `size` queries, in scratch memory."""

    size: int
    queries: FloatPtr  # [size, width]
    mixed: FloatPtr  # [size, width]: values so far, weighted by exp(score - peak)
    scores: FloatPtr  # [size, SCORE_CHUNK]
    peaks: FloatPtr  # [size, LANES]
    totals: FloatPtr  # [size, LANES]: the weights so far, lane by lane


@inline
def weigh(state: Softmax, query: int, visible: int, scored: int, width: int) -> None:
    """Turns a query's first `visible` scores into weights, and the rest of `scored` into zeros."""
    scores, zeros = state.scores + query * SCORE_CHUNK, splat(0.0)
    peak = old_peak = load(state.peaks + query * LANES)
    for i in range(0, min(visible, scored), LANES):
        peak = maximum(peak, first_lanes(visible - i, load(scores + i), peak))
    peak = splat(lane_max(peak))
    fade = exp(old_peak - peak)
    total = load(state.totals + query * LANES) * fade
    for i in range(0, scored, LANES):
        weights = first_lanes(visible - i, exp(load(scores + i) - peak), zeros)
        store(scores + i, weights)
        total = total + weights
    store(state.peaks + query * LANES, peak)
    store(state.totals + query * LANES, total)
    for i in range(query * width, (query + 1) * width, LANES):
        store(state.mixed + i, load(state.mixed + i) * fade)


@inline
def page_keys(args: AttendArgs, span: Span, head: int, page: int) -> HalfPtr:
    held = span.pages[min(page, (span.position + span.rows - 1) // PAGE)]
    return args.cache + (held * args.cache_heads + head) * 2 * PAGE * args.head_width


@inline
def attend_chunk(args: AttendArgs, span: Span, head: int, start: int, state: Softmax) -> None:
    width, first_page = args.head_width, start // PAGE
    pages = (min(SCORE_CHUNK, span.position + span.rows - start) + PAGE - 1) // PAGE
    for n in range(pages):
        keys = page_keys(args, span, head, first_page + n)
        scores, values = state.scores + n * PAGE, keys + PAGE * width
        product = Product(
            scores, SCORE_CHUNK, state.queries, width, keys, PAGE, values, width, False
        )
        multiply(product, state.size, PAGE, 2, HALF)
    for query in range(state.size):
        position = span.position + query * span.rows // state.size
        weigh(state, query, position + 1 - start, pages * PAGE, width)
    for n in range(pages):
        values = page_keys(args, span, head, first_page + n) + PAGE * width
        keys = page_keys(args, span, head, first_page + n + SCORE_CHUNK // PAGE)
        weights = state.scores + n * PAGE
        product = Product(state.mixed, width, weights, SCORE_CHUNK, values, width, keys, PAGE, True)
        multiply(product, state.size, width, 2, HALF)


@inline
def attend_span(args: AttendArgs, span: Span, head: int, scratch: FloatPtr) -> None:
    width = args.head_width
    first_head = max(head * args.group - args.skew, 0)
    heads = min((head + 1) * args.group - args.skew, args.query_heads) - first_head
    count = span.rows * heads
    scores = scratch + 2 * count * width
    peaks = scores + count * SCORE_CHUNK
    state = Softmax(count, scratch, scratch + count * width, scores, peaks, peaks + count * LANES)

    fill_zeros(state.mixed, count * width)
    fill_zeros(state.totals, count * LANES)
    for query in range(count):
        place = (
            (span.row + query // heads) * args.query_heads + first_head + query % heads
        ) * width
        store(state.peaks + query * LANES, splat(LOWEST_SCORE))
        for i in range(0, width, LANES):
            store(
                state.queries + query * width + i,
                load(args.queries + place + i) * splat(args.scale),
            )

    for start in range(0, span.position + span.rows, SCORE_CHUNK):
        attend_chunk(args, span, head, start, state)

    for query in range(count):
        place = (
            (span.row + query // heads) * args.query_heads + first_head + query % heads
        ) * width
        factor = splat(1.0) / splat(lane_sum(load(state.totals + query * LANES)))
        for i in range(0, width, LANES):
            store(args.out + place + i, load(state.mixed + query * width + i) * factor)


@inline
def attend(args: AttendArgs, first: int, last: int, scratch: BytePtr) -> None:
    """A task is one span against one head of the cache."""
    for task in range(first, last):
        head, span = divmod(task, args.span_count[0])
        attend_span(args, read_span(args.spans + span * SPAN_BYTES), head, as_floats(scratch))
