"""Where a step's rows write in one group of caches, and what they attend to there."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import PAGE, Capacity, Segment
from spmd.kernels.cpu.abi import MAX_SPLIT_ROWS, PART, SPAN_ROWS, Span
from spmd.kernels.ops import CacheShard
from spmd.kernels.runtime.abi import pointer
from spmd.kernels.runtime.pool import allocate

Indexes = NDArray[np.int64]


class CacheRows:
    """To the kernels, a rank's pages of a split cache are a shorter sequence with no gaps."""

    def __init__(self, capacity: Capacity, shard: CacheShard) -> None:
        self._shard, self.max_parts = shard, -(-capacity.context // PART)
        # Each row's slot, and the last position that it sees, or -1.
        self.slots, self.positions = np.zeros((2, capacity.rows), np.int64)
        max_spans = capacity.rows + MAX_SPLIT_ROWS * self.max_parts
        self.spans = allocate((max_spans, len(Span._fields)), np.int64)
        self.span_count, self.split_rows = np.zeros((2, 1), np.int64)

    def fill(
        self, batch: Sequence[Segment], tables: list[Indexes], slots: Indexes, positions: Indexes
    ) -> None:
        if (shard := self._shard).is_split:
            tables = [_local_pages(shard, each[_holds(shard, each)]) for each in tables]
            pages, offsets = np.divmod(slots, PAGE)
            slots = _local_pages(shard, pages) * _holds(shard, pages) * PAGE + offsets
            positions = _held_before(shard, positions + 1, PAGE) - 1
        self._tables, rows = tables, len(positions)  # spans point into them
        self.slots[:rows], self.positions[:rows] = slots, positions
        seen = positions.tolist()
        is_split = rows <= MAX_SPLIT_ROWS and max(seen, default=0) >= PART
        spans = list(_spans(batch, tables, seen, is_split))
        self.spans[: len(spans)] = spans
        self.span_count[0], self.split_rows[0] = len(spans), rows * is_split


def _holds(shard: CacheShard, pages: Indexes) -> NDArray[np.bool_]:
    turns = pages % shard.period
    return (shard.held.start <= turns) & (turns < shard.held.stop)


def _held_before(shard: CacheShard, indexes: Indexes, per_page: int) -> Indexes:
    """Counts the rank's own pages or positions that come before each of these."""
    periods, rest = np.divmod(indexes, shard.period * per_page)
    own = len(shard.held) * per_page
    counts: Indexes = periods * own + (rest - shard.held.start * per_page).clip(0, own)
    return counts


def _local_pages(shard: CacheShard, pages: Indexes) -> Indexes:
    return _held_before(shard, pages, 1) + 1


def _spans(
    batch: Sequence[Segment], tables: list[Indexes], positions: list[int], is_split: bool
) -> Iterator[Span]:
    stop = 0
    for segment, pages in zip(batch, tables, strict=True):
        start, stop, table = stop, stop + len(segment.tokens), pointer(pages)
        parts = range(positions[stop - 1] // PART + 1) if is_split else [-1]
        for row in range(start, stop, SPAN_ROWS):
            rows = min(SPAN_ROWS, stop - row)
            yield from (Span(row, rows, positions[row + rows - 1] + 1, table, n) for n in parts)
