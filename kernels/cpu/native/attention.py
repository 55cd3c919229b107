"""Attention over the paged cache. The query heads of a KV head share each read of it.

Softmaxes run over chunks and parts at fixed positions. So a row's bits depend neither on its span,
nor on whether one task goes through its parts or several share them.
"""

from typing import NamedTuple

from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.abi import (
    BYTE,
    MAX_SPLIT_ROWS,
    PART,
    SCORE_CHUNK,
    SOFTMAX_FLOATS,
    AttendArgs,
    Span,
)
from spmd.kernels.cpu.native.cache_pages import Page, exponents_at, load_scales, page_at
from spmd.kernels.cpu.native.float_matmul import Product, multiply
from spmd.kernels.cpu.native.rowwise import peak_size
from spmd.kernels.cpu.native.softmax import begin, copy_scaled, finish, merge, weigh
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_floats, prefetch, reader
from spmd.kernels.runtime.native.vector import if_greater, load, nan_unless_finite, splat, store

SPAN_BYTES = 8 * len(Span._fields)
KEYS, VALUES = 0, PAGE  # where each side starts among a page's scales
read_span = reader(Span)


class Team(NamedTuple):
    """A span's queries of one KV head, in scratch memory."""

    size: int
    queries: FloatPtr  # [size, width]
    scores: FloatPtr  # [size, SCORE_CHUNK]
    softmaxes: FloatPtr  # [size, SOFTMAX_FLOATS + width], of the part under way


@inline
def page_index(args: AttendArgs, span: Span, head: int, page: int) -> int:
    return head * args.cache_pages + span.pages[min(page, (span.position + span.rows - 1) // PAGE)]


@inline
def span_page(args: AttendArgs, span: Span, head: int, page: int, kind: int) -> Page:
    return page_at(args.cache, page_index(args, span, head, page), args.head_width, kind)


@inline
def apply_scales(
    args: AttendArgs, index: int, side: int, scores: FloatPtr, size: int, kind: int
) -> None:
    """Multiplies a page's scores by its keys' scales, or its weights by its values' scales."""
    for i in range(0, PAGE, LANES):
        if kind == BYTE:
            scales = load(page_at(args.cache, index, args.head_width, kind).scales + side + i)
        else:
            scales = load_scales(exponents_at(args.exponents, index) + side + i)
        for query in range(size):
            at = scores + query * SCORE_CHUNK + i
            x = load(at)
            # A hidden position's weight stays zero, even if its scale is NaN.
            store(at, x * scales if side == KEYS else if_greater(x, splat(0.0), x * scales, x))


@inline
def attend_chunk(
    args: AttendArgs, span: Span, head: int, start: int, team: Team, kind: int
) -> None:
    width, first_page = args.head_width, start // PAGE
    pages = (min(SCORE_CHUNK, span.position + span.rows - start) + PAGE - 1) // PAGE
    step, has_scales = SOFTMAX_FLOATS + width, kind == BYTE or args.exponents[0] != 0
    for n in range(pages):
        page, scores = span_page(args, span, head, first_page + n, kind), team.scores + n * PAGE
        if kind == BYTE:
            for i in range(0, 2 * PAGE, LANES):
                prefetch(page.scales + i)
        product = Product(
            scores, SCORE_CHUNK, team.queries, width, page.keys, PAGE, page.values, width, False
        )
        multiply(product, team.size, PAGE, 2, kind)
        if has_scales:
            index = page_index(args, span, head, first_page + n)
            apply_scales(args, index, KEYS, scores, team.size, kind)
    for query in range(team.size):
        last = span.position + query * span.rows // team.size + 1 - start
        state, scores = team.softmaxes + query * step, team.scores + query * SCORE_CHUNK
        weigh(state, scores, last - args.window, last, pages * PAGE, width)
    for n in range(pages):
        page, weights = span_page(args, span, head, first_page + n, kind), team.scores + n * PAGE
        keys = span_page(args, span, head, first_page + n + SCORE_CHUNK // PAGE, kind).keys
        if has_scales:
            index = page_index(args, span, head, first_page + n)
            apply_scales(args, index, VALUES, weights, team.size, kind)
        mixed = team.softmaxes + SOFTMAX_FLOATS
        product = Product(mixed, step, weights, SCORE_CHUNK, page.values, width, keys, PAGE, True)
        multiply(product, team.size, width, 2, kind)


@inline
def query_number(args: AttendArgs, span: Span, heads: range, query: int) -> int:
    """Among all of the step's."""
    row, head = divmod(query, heads.stop - heads.start)
    return (span.row + row) * args.query_heads + heads.start + head


@inline
def part_of(args: AttendArgs, part: int, query: int) -> FloatPtr:
    step = SOFTMAX_FLOATS + args.head_width
    return args.parts + (part * MAX_SPLIT_ROWS * args.query_heads + query) * step


@inline
def attend_span(args: AttendArgs, span: Span, head: int, scratch: FloatPtr, kind: int) -> None:
    width, first = args.head_width, head * args.group - args.head_offset
    heads = range(max(first, 0), min(first + args.group, args.query_heads))
    size, step = span.rows * (heads.stop - heads.start), SOFTMAX_FLOATS + width
    team = Team(size, scratch, scratch + size * width, scratch + size * (width + SCORE_CHUNK))
    wholes = team.softmaxes + size * step
    for query in range(size):
        given = args.queries + query_number(args, span, heads, query) * width
        # An infinite query could score -inf everywhere, which would pass for equal weights.
        scale = splat(args.scale) + nan_unless_finite(splat(peak_size(given, width)))
        copy_scaled(given, scale, team.queries + query * width, width)
        begin(wholes + query * step, width)

    oldest, end = max(span.position + 1 - args.window, 0), span.position + span.rows
    parts = range(oldest // PART, (end + PART - 1) // PART)
    for part in parts if span.part < 0 else range(span.part, span.part + 1):
        for query in range(size):
            begin(team.softmaxes + query * step, width)
        since = max(oldest - oldest % SCORE_CHUNK, part * PART)
        for start in range(since, min(end, (part + 1) * PART), SCORE_CHUNK):
            attend_chunk(args, span, head, start, team, kind)
        for query in range(size):
            merge(wholes + query * step, team.softmaxes + query * step, width)

    for query in range(size):
        number = query_number(args, span, heads, query)
        if span.part < 0:
            finish(wholes + query * step, args.out + number * width, width)
        else:
            copy_scaled(wholes + query * step, splat(1.0), part_of(args, span.part, number), step)


@inline
def attend(args: AttendArgs, first: int, last: int, scratch: BytePtr, kind: int) -> None:
    """A task is one span against one head of the cache."""
    for task in range(first, last):
        head, span = divmod(task, args.span_count[0])
        attend_span(args, read_span(args.spans + span * SPAN_BYTES), head, as_floats(scratch), kind)


@inline
def join_parts(args: AttendArgs, first: int, last: int, scratch: BytePtr) -> None:
    """A task is one row."""
    whole, width = as_floats(scratch), args.head_width
    for query in range(first * args.query_heads, last * args.query_heads):
        begin(whole, width)
        for part in range(args.positions[query // args.query_heads] // PART + 1):
            merge(whole, part_of(args, part, query), width)
        finish(whole, args.out + query * width, width)
