"""A step's batch, laid out where the kernels read it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import PAGE, Capacity, Segment, pages_for
from spmd.kernels.cpu.abi import SPAN_ROWS, Group, Span, pointer
from spmd.kernels.ops import Rows


class Inputs:
    def __init__(self, capacity: Capacity, frequencies: NDArray[np.float64]) -> None:
        self._capacity = capacity
        self._frequencies = frequencies
        # For each kind of row: all of them as one group, and whether there are any.
        self.groups = np.zeros((len(Rows), len(Group._fields)), np.int64)
        self.group_counts = np.zeros(len(Rows), np.int64)
        self.counts = self.groups[:, Group._fields.index("rows")]
        self.routed = np.zeros(
            (len(Rows), 2), np.int64
        )  # slots and groups, once experts are chosen
        self.every_row = np.arange(capacity.rows, dtype=np.int64)
        self.tokens, self.slots, self.output_rows = np.zeros((3, capacity.rows), np.int64)
        self.turns = np.zeros((capacity.rows, 2, len(frequencies)), np.float32)
        self.spans = np.zeros((capacity.rows, len(Span._fields)), np.int64)
        self.span_count = np.zeros(1, np.int64)
        self._page_tables: list[NDArray[np.int64]] = []

    def fill(self, batch: Sequence[Segment]) -> None:
        """Kernels check nothing, so a batch that would reach outside their memory stops here."""
        if sum(len(segment.tokens) for segment in batch) > self._capacity.rows:
            raise ValueError(f"a step holds at most {self._capacity.rows} tokens")
        self._page_tables = [self._page_table(segment) for segment in batch]
        row = outputs = spans = 0
        for segment, pages in zip(batch, self._page_tables, strict=True):
            count = len(segment.tokens)
            rows, positions = slice(row, row + count), np.arange(count) + segment.start
            self.tokens[rows] = segment.tokens
            self.slots[rows] = pages[positions // PAGE] * PAGE + positions % PAGE
            angles = positions[:, None] * self._frequencies
            self.turns[rows, 0], self.turns[rows, 1] = np.cos(angles), np.sin(angles)
            for done in range(0, count, SPAN_ROWS):
                length = min(SPAN_ROWS, count - done)
                span = Span(row + done, length, segment.start + done, pointer(pages))
                self.spans[spans] = np.array(span)
                spans += 1
            row += count
            self.output_rows[outputs : outputs + segment.outputs] = range(
                row - segment.outputs, row
            )
            outputs += segment.outputs
        self.counts[Rows.TOKENS], self.counts[Rows.OUTPUTS] = row, outputs
        self.group_counts[:], self.routed[:] = self.counts > 0, 0
        self.span_count[0] = spans

    def _page_table(self, segment: Segment) -> NDArray[np.int64]:
        pages = np.array(segment.pages, np.int64)
        if segment.start < 0 or not 0 <= segment.outputs <= len(segment.tokens):
            raise ValueError("a segment's start or outputs are out of range")
        if len(pages) < pages_for(segment.start + len(segment.tokens)):
            raise ValueError("a segment has too few pages")
        if pages.min() < 0 or pages.max() >= self._capacity.pages:
            raise ValueError("a segment names a page outside the cache")
        return pages
