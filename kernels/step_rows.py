"""A batch as arrays, with an entry for each row of the step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import PAGE, Capacity, Segment, pages_for


class StepRows:
    def __init__(self, capacity: Capacity, frequencies: NDArray[np.float64]) -> None:
        self._capacity, self._frequencies = capacity, frequencies
        self.tokens, self.positions, self.slots = np.zeros((3, capacity.rows), np.int64)
        self.output_rows = np.zeros(capacity.rows, np.int64)
        self.turns = np.zeros((capacity.rows, 2, len(frequencies)), np.float32)
        self.page_tables: list[NDArray[np.int64]] = []  # of each segment

    def fill(self, batch: Sequence[Segment]) -> tuple[int, int]:
        """Returns the count of each kind of `ops.Rows`.

        Kernels check nothing, so a batch that would reach outside their memory stops here.
        """
        most, max_outputs = self._capacity.rows, self._capacity.outputs
        if sum(len(segment.tokens) for segment in batch) > most:
            raise ValueError(f"a step holds at most {most} tokens")
        if sum(segment.outputs for segment in batch) > max_outputs:
            raise ValueError(f"a step gives at most {max_outputs} rows of logits")
        self.page_tables = [self._page_table(segment) for segment in batch]
        row = outputs = 0
        for (tokens, start, _, wanted), pages in zip(batch, self.page_tables, strict=True):
            rows, positions = slice(row, row + len(tokens)), np.arange(len(tokens)) + start
            self.tokens[rows], self.positions[rows] = tokens, positions
            self.slots[rows] = pages[positions // PAGE] * PAGE + positions % PAGE
            self.output_rows[outputs : outputs + wanted] = range(rows.stop - wanted, rows.stop)
            row, outputs = rows.stop, outputs + wanted
        angles = self.positions[:row, None] * self._frequencies
        self.turns[:row, 0], self.turns[:row, 1] = np.cos(angles), np.sin(angles)
        return row, outputs

    def _page_table(self, segment: Segment) -> NDArray[np.int64]:
        needed = pages_for(segment.start + len(segment.tokens))
        if segment.start < 0 or not 0 <= segment.outputs <= len(segment.tokens):
            raise ValueError("a segment's start or outputs are out of range")
        if not needed <= min(len(segment.pages), self._capacity.pages):
            raise ValueError("a segment has too few pages")
        pages = np.array(segment.pages[:needed], np.int64)
        if pages.min() < 0 or pages.max() >= self._capacity.pages:
            raise ValueError("a segment names a page outside the cache")
        return pages
