"""Attention over the paged f16 cache.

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
    Span,
)
from spmd.kernels.cpu.native.float_matmul import Product, multiply
from spmd.kernels.cpu.native.language import Floats, inline
from spmd.kernels.cpu.native.memory import as_bytes, as_floats, reader
from spmd.kernels.cpu.native.rowwise import fill_zeros
from spmd.kernels.cpu.native.vector import (
    exp,
    lane_max,
    lane_sum,
    lanes_between,
    load,
    maximum,
    splat,
    store,
)
from spmd.kernels.formats import LANES

LOWEST_SCORE = -1e30
SPAN_BYTES = 8 * len(Span._fields)
read_span = reader(Span)


class Softmax(NamedTuple):
    """The running state of `size` queries, in scratch memory."""

    size: int
    queries: FloatPtr  # [size, width]
    mixed: FloatPtr  # [size, width]: values so far, weighted by exp(score - peak)
    scores: FloatPtr  # [size, SCORE_CHUNK]
    peaks: FloatPtr  # [size, LANES]
    totals: FloatPtr  # [size, LANES]: the weights so far, lane by lane


@inline
def copy_scaled(x: FloatPtr, factor: Floats, out: FloatPtr, width: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, load(x + i) * factor)


@inline
def weigh(state: Softmax, query: int, first: int, last: int, scored: int, width: int) -> None:
    """Turns a query's scores from `first` up to `last` into weights, and the others into zeros."""
    scores, zeros = state.scores + query * SCORE_CHUNK, splat(0.0)
    peak = old_peak = load(state.peaks + query * LANES)
    for i in range(0, min(last, scored), LANES):
        peak = maximum(peak, lanes_between(first - i, last - i, load(scores + i), peak))
    peak = splat(lane_max(peak))
    fade = exp(old_peak - peak)
    total = load(state.totals + query * LANES) * fade
    for i in range(0, scored, LANES):
        weights = lanes_between(first - i, last - i, exp(load(scores + i) - peak), zeros)
        store(scores + i, weights)
        total = total + weights
    store(state.peaks + query * LANES, peak)
    store(state.totals + query * LANES, total)
    copy_scaled(state.mixed + query * width, fade, state.mixed + query * width, width)


@inline
def page_keys(args: AttendArgs, span: Span, head: int, page: int) -> BytePtr:
    held = span.pages[min(page, (span.position + span.rows - 1) // PAGE)]
    return as_bytes(args.cache + (held * args.cache_heads + head) * 2 * PAGE * args.head_width)


@inline
def attend_chunk(args: AttendArgs, span: Span, head: int, start: int, state: Softmax) -> None:
    width, first_page = args.head_width, start // PAGE
    values_offset = 2 * PAGE * width  # in bytes
    pages = (min(SCORE_CHUNK, span.position + span.rows - start) + PAGE - 1) // PAGE
    for n in range(pages):
        keys = page_keys(args, span, head, first_page + n)
        scores, values = state.scores + n * PAGE, keys + values_offset
        product = Product(
            scores, SCORE_CHUNK, state.queries, width, keys, PAGE, values, width, False
        )
        multiply(product, state.size, PAGE, 2, HALF)
    for query in range(state.size):
        last = span.position + query * span.rows // state.size + 1 - start
        weigh(state, query, last - args.window, last, pages * PAGE, width)
    for n in range(pages):
        values = page_keys(args, span, head, first_page + n) + values_offset
        keys = page_keys(args, span, head, first_page + n + SCORE_CHUNK // PAGE)
        weights = state.scores + n * PAGE
        product = Product(state.mixed, width, weights, SCORE_CHUNK, values, width, keys, PAGE, True)
        multiply(product, state.size, width, 2, HALF)


@inline
def query_place(args: AttendArgs, span: Span, heads: range, query: int) -> int:
    row, head = divmod(query, heads.stop - heads.start)
    return ((span.row + row) * args.query_heads + heads.start + head) * args.head_width


@inline
def attend_span(args: AttendArgs, span: Span, head: int, scratch: FloatPtr) -> None:
    width, first = args.head_width, head * args.group - args.skew
    heads = range(max(first, 0), min(first + args.group, args.query_heads))
    count = span.rows * (heads.stop - heads.start)
    scores = scratch + 2 * count * width
    peaks = scores + count * SCORE_CHUNK
    state = Softmax(count, scratch, scratch + count * width, scores, peaks, peaks + count * LANES)

    fill_zeros(state.mixed, count * width)
    fill_zeros(state.totals, count * LANES)
    for query in range(count):
        given = args.queries + query_place(args, span, heads, query)
        copy_scaled(given, splat(args.scale), state.queries + query * width, width)
        store(state.peaks + query * LANES, splat(LOWEST_SCORE))

    oldest = max(span.position + 1 - args.window, 0)
    for start in range(oldest - oldest % SCORE_CHUNK, span.position + span.rows, SCORE_CHUNK):
        attend_chunk(args, span, head, start, state)

    for query in range(count):
        out = args.out + query_place(args, span, heads, query)
        factor = splat(1.0) / splat(lane_sum(load(state.totals + query * LANES)))
        copy_scaled(state.mixed + query * width, factor, out, width)


@inline
def attend(args: AttendArgs, first: int, last: int, scratch: BytePtr) -> None:
    """A task is one span against one head of the cache."""
    for task in range(first, last):
        head, span = divmod(task, args.span_count[0])
        attend_span(args, read_span(args.spans + span * SPAN_BYTES), head, as_floats(scratch))
