"""Attention over the paged cache. The query heads of a KV head share each read of it.

As in flash decoding, the context is cut into partitions ("parts") with softmaxes of their own.
Parts, and the chunks within them, lie at fixed positions. So a row's bits depend neither on its
span, nor on whether one task goes through its parts or several tasks share them.
"""

from typing import NamedTuple

from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.abi import (
    MAX_SPLIT_ROWS,
    PART,
    SCORE_CHUNK,
    SOFTMAX_FLOATS,
    AttendArgs,
    Span,
)
from spmd.kernels.cpu.native.cache_pages import Page, exponents_at, load_scales, page_at, transpose
from spmd.kernels.cpu.native.float_matmul import Product, multiply
from spmd.kernels.cpu.native.rowwise import abs_max, add_scaled, heads_in, task_columns
from spmd.kernels.cpu.native.softmax import (
    add_sink,
    begin,
    copy_scaled,
    finish,
    finish_with_lse,
    merge,
    weigh,
)
from spmd.kernels.formats import INT8, LANES
from spmd.kernels.ops import LSE_WIDTH
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_bytes, as_floats, prefetch, reader
from spmd.kernels.runtime.native.vector import if_greater, load, nan_unless_finite, splat, store

SPAN_BYTES = 8 * len(Span._fields)
KEYS, VALUES = 0, PAGE  # where each side starts among a page's scales
read_span = reader(Span)


class Queries(NamedTuple):
    """A span's queries of one KV head, in scratch memory."""

    size: int
    scaled: FloatPtr  # [size, query width], times the attention's scale
    scores: FloatPtr  # [size, SCORE_CHUNK]
    softmaxes: FloatPtr  # [size, SOFTMAX_FLOATS + value width], of the part under way
    latent_scores: FloatPtr  # like the scores, and followed by room for a page of latents


@inline
def page_index(args: AttendArgs, span: Span, head: int, page: int) -> int:
    return head * args.cache_pages + span.pages[min(page, (span.stop - 1) // PAGE)]


@inline
def span_page(args: AttendArgs, span: Span, head: int, page: int, dtype: int) -> Page:
    index = page_index(args, span, head, page)
    return page_at(args.cache, index, args.head_width, args.value_width, dtype)


@inline
def apply_scales(
    args: AttendArgs,
    index: int,
    side: int,
    scores: FloatPtr,
    size: int,
    are_weights: bool,
    dtype: int,
) -> None:
    """Multiplies a page's scores or weights by the scales of its keys or of its values."""
    for i in range(0, PAGE, LANES):
        if dtype == INT8:
            page = page_at(args.cache, index, args.head_width, args.value_width, dtype)
            scales = load(page.scales + side + i)
        else:
            scales = load_scales(exponents_at(args.exponents, index) + side + i)
        for query in range(size):
            at = scores + query * SCORE_CHUNK + i
            x = load(at)
            # A hidden position's weight stays zero, even if its scale is NaN.
            store(at, if_greater(x, splat(0.0), x * scales, x) if are_weights else x * scales)


@inline
def attend_chunk(
    args: AttendArgs, span: Span, head: int, start: int, queries: Queries, dtype: int
) -> None:
    width, first_page = args.value_width, start // PAGE
    pages = (min(SCORE_CHUNK, span.stop - start) + PAGE - 1) // PAGE
    step, has_scales = SOFTMAX_FLOATS + width, dtype == INT8 or args.exponents[0] != 0
    for n in range(pages):
        page, scores = span_page(args, span, head, first_page + n, dtype), queries.scores + n * PAGE
        if dtype == INT8:
            for i in range(0, 2 * PAGE, LANES):
                prefetch(page.scales + i)
        index = page_index(args, span, head, first_page + n)
        after = span_page(args, span, head, first_page + n + 1, dtype)
        # One loop for keys and latents, since each use of `multiply` is much code.
        for side in range(0, 2 * PAGE if args.query_width > args.head_width else PAGE, PAGE):
            out, x, keys, depth = scores, queries.scaled, page.keys, args.head_width
            if side == VALUES:
                out, x, depth = queries.latent_scores, x + depth, width
                keys = as_bytes(out + queries.size * SCORE_CHUNK)
                transpose(page.values, keys, width, dtype)
            upcoming = page.values if side == KEYS else after.values
            product = Product(
                out, SCORE_CHUNK, x, args.query_width, keys, PAGE, upcoming, depth, False
            )
            multiply(product, queries.size, PAGE, 2, dtype)
            if has_scales:
                apply_scales(args, index, side, out, queries.size, False, dtype)
            for query in range(queries.size if side == VALUES else 0):
                add_scaled(scores + query * SCORE_CHUNK, out + query * SCORE_CHUNK, 1.0, PAGE)
    for query in range(queries.size):
        last = args.positions[span.row + query * span.rows // queries.size] + 1 - start
        state, scores = queries.softmaxes + query * step, queries.scores + query * SCORE_CHUNK
        weigh(state, scores, last - args.window, last, pages * PAGE, width)
    for n in range(pages):
        page, weights = (
            span_page(args, span, head, first_page + n, dtype),
            queries.scores + n * PAGE,
        )
        keys = span_page(args, span, head, first_page + n + SCORE_CHUNK // PAGE, dtype).keys
        if has_scales:
            index = page_index(args, span, head, first_page + n)
            apply_scales(args, index, VALUES, weights, queries.size, True, dtype)
        out = queries.softmaxes + SOFTMAX_FLOATS
        product = Product(out, step, weights, SCORE_CHUNK, page.values, width, keys, PAGE, True)
        multiply(product, queries.size, width, 2, dtype)


@inline
def query_number(args: AttendArgs, span: Span, heads: range, query: int) -> int:
    """Returns the index of one of a span's queries among all the queries of the step."""
    row, head = divmod(query, heads.stop - heads.start)
    return (span.row + row) * args.query_heads + heads.start + head


@inline
def part_state(args: AttendArgs, part: int, query: int) -> FloatPtr:
    step = SOFTMAX_FLOATS + args.value_width
    return args.parts + (part * MAX_SPLIT_ROWS * args.query_heads + query) * step


@inline
def finish_query(args: AttendArgs, state: FloatPtr, query: int) -> None:
    width = args.value_width
    if args.has_sinks:
        add_sink(state, args.sinks[query % args.query_heads], width)
    if args.gives_lse:
        finish_with_lse(state, args.out + query * (width + LSE_WIDTH), width)
    else:
        finish(state, args.out + query * width, width)


@inline
def attend_span(args: AttendArgs, span: Span, head: int, scratch: FloatPtr, dtype: int) -> None:
    width, first = args.value_width, head * args.group - args.head_offset
    heads = range(max(first, 0), min(first + args.group, args.query_heads))
    size, step = span.rows * (heads.stop - heads.start), SOFTMAX_FLOATS + width
    scores, depth = scratch + size * args.query_width, args.query_width
    merged = scores + size * (SCORE_CHUNK + step)
    queries = Queries(size, scratch, scores, scores + size * SCORE_CHUNK, merged + size * step)
    for query in range(size):
        given = args.queries + query_number(args, span, heads, query) * depth
        # An infinite query could score -inf everywhere, which would pass for equal weights.
        scale = splat(args.scale) + nan_unless_finite(splat(abs_max(given, depth)))
        copy_scaled(given, scale, queries.scaled + query * depth, depth)
        begin(merged + query * step, width)

    oldest, end = max(args.positions[span.row] + 1 - args.window, 0), span.stop
    parts = range(oldest // PART, (end + PART - 1) // PART)
    for part in parts if span.part < 0 else range(span.part, span.part + 1):
        for query in range(size):
            begin(queries.softmaxes + query * step, width)
        since = max(oldest - oldest % SCORE_CHUNK, part * PART)
        for start in range(since, min(end, (part + 1) * PART), SCORE_CHUNK):
            attend_chunk(args, span, head, start, queries, dtype)
        for query in range(size):
            merge(merged + query * step, queries.softmaxes + query * step, width)

    for query in range(size):
        number = query_number(args, span, heads, query)
        if span.part < 0:
            finish_query(args, merged + query * step, number)
        else:
            copy_scaled(
                merged + query * step, splat(1.0), part_state(args, span.part, number), step
            )


@inline
def attend(args: AttendArgs, first: int, last: int, scratch: BytePtr, dtype: int) -> None:
    """A task is one span against one head of the cache."""
    for task in range(first, last):
        head, span = divmod(task, args.span_count[0])
        attend_span(
            args, read_span(args.spans + span * SPAN_BYTES), head, as_floats(scratch), dtype
        )


@inline
def join_parts(args: AttendArgs, first: int, last: int, scratch: BytePtr) -> None:
    """Merges the softmaxes of a split context. Its tasks are an elementwise kernel's."""
    merged, width = as_floats(scratch), args.value_width
    for task in range(first, last):
        own = task_columns(task, args.query_heads * width)
        for query in heads_in(own, width):
            begin(merged, width)
            for part in range((args.positions[own.row] + PART) // PART):
                merge(merged, part_state(args, part, query), width)
            finish_query(args, merged, query)
