"""A step's batch, laid out where the kernels read it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.cpu.abi import MAX_SPLIT_ROWS, PART, SPAN_ROWS, Group, Span
from spmd.kernels.ops import Program, Rows
from spmd.kernels.runtime.abi import pointer
from spmd.kernels.runtime.pool import allocate
from spmd.kernels.step_rows import StepRows


class Inputs(StepRows):
    def __init__(self, capacity: Capacity, program: Program) -> None:
        super().__init__(capacity, program)
        # For each kind of row: all of them as one group, and whether there are any.
        self.groups = np.zeros((len(Rows), len(Group._fields)), np.int64)
        self.group_counts = np.zeros(len(Rows), np.int64)
        self.counts = self.groups[:, Group._fields.index("rows")]
        self.routed = np.zeros((len(Rows), 2), np.int64)  # slots and groups of an MoE layer
        self.every_row = np.arange(capacity.rows, dtype=np.int64)
        self.max_parts = -(-capacity.context // PART)
        max_spans = capacity.rows + MAX_SPLIT_ROWS * self.max_parts
        self.spans = allocate((len(capacity.pages), max_spans, len(Span._fields)), np.int64)
        self.span_count, self.split_rows = np.zeros((2, 1), np.int64)

    def fill(self, batch: Sequence[Segment]) -> tuple[int, int]:
        self.counts[:] = rows, outputs = super().fill(batch)
        self.group_counts[:], self.routed[:] = (rows > 0, outputs > 0), 0
        is_split = rows <= MAX_SPLIT_ROWS and max(self.positions[:rows].tolist(), default=0) >= PART
        for group, tables in enumerate(self.page_tables):
            spans = list(_spans(batch, tables, is_split))
            self.spans[group, : len(spans)] = spans
        self.span_count[0], self.split_rows[0] = len(spans), rows * is_split
        return rows, outputs


def _spans(
    batch: Sequence[Segment], tables: list[NDArray[np.int64]], is_split: bool
) -> Iterator[Span]:
    row = 0
    for segment, pages in zip(batch, tables, strict=True):
        count, table = len(segment.tokens), pointer(pages)
        parts = range(-(-(segment.start + count) // PART)) if is_split else [-1]
        for done in range(0, count, SPAN_ROWS):
            bounds = row + done, min(SPAN_ROWS, count - done), segment.start + done
            yield from (Span(*bounds, table, part) for part in parts)
        row += count
