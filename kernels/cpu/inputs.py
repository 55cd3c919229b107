"""A step's batch, laid out where the kernels read it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.cpu.abi import SPAN_ROWS, Group, Span, pointer
from spmd.kernels.ops import Rows
from spmd.kernels.step_rows import StepRows


class Inputs(StepRows):
    def __init__(self, capacity: Capacity, frequencies: NDArray[np.float64]) -> None:
        super().__init__(capacity, frequencies)
        # For each kind of row: all of them as one group, and whether there are any.
        self.groups = np.zeros((len(Rows), len(Group._fields)), np.int64)
        self.group_counts = np.zeros(len(Rows), np.int64)
        self.counts = self.groups[:, Group._fields.index("rows")]
        self.routed = np.zeros((len(Rows), 2), np.int64)  # slots and groups of a mixture
        self.every_row = np.arange(capacity.rows, dtype=np.int64)
        self.spans = np.zeros((capacity.rows, len(Span._fields)), np.int64)
        self.span_count = np.zeros(1, np.int64)

    def fill(self, batch: Sequence[Segment]) -> tuple[int, int]:
        self.counts[:] = counts = super().fill(batch)
        self.group_counts[:], self.routed[:] = self.counts > 0, 0
        row = spans = 0
        for segment, pages in zip(batch, self.page_tables, strict=True):
            count = len(segment.tokens)
            for done in range(0, count, SPAN_ROWS):
                length = min(SPAN_ROWS, count - done)
                span = Span(row + done, length, segment.start + done, pointer(pages))
                self.spans[spans] = np.array(span)
                spans += 1
            row += count
        self.span_count[0] = spans
        return counts
