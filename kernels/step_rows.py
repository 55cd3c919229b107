"""A batch as arrays, with an entry for each row of the step."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import PAGE, Capacity, Segment, pages_for
from spmd.kernels.formats import LANES
from spmd.kernels.ops import Rope


class StepRows:
    def __init__(self, capacity: Capacity, ropes: Sequence[Rope]) -> None:
        self._capacity = capacity
        self.tokens, self.positions, self.output_rows = np.zeros((3, capacity.rows), np.int64)
        # For each group of caches: each row's cache slot, and each segment's page table.
        self.slots = np.zeros((len(capacity.pages), capacity.rows), np.int64)
        self.page_tables: list[list[NDArray[np.int64]]] = []
        # For each rope, a row has its cosines, its sines, and a vector of its queries' scale.
        starts = list(accumulate((2 * len(each.frequencies) + LANES for each in ropes), initial=0))
        self.rope_starts = dict(zip(ropes, starts, strict=False))
        self.rotations = np.ones((capacity.rows, starts[-1]), np.float32)
        self._ropes = [(rope, np.array(rope.frequencies), self.rope_starts[rope]) for rope in ropes]

    def fill(self, batch: Sequence[Segment]) -> tuple[int, int]:
        """Fills the arrays, and returns the count of each kind of `ops.Rows`.

        Kernels check nothing, so a batch that would reach outside their memory stops here.
        """
        max_rows, pages, max_outputs, context = self._capacity
        if sum(len(segment.tokens) for segment in batch) > max_rows:
            raise ValueError(f"a step holds at most {max_rows} tokens")
        if sum(segment.outputs for segment in batch) > max_outputs:
            raise ValueError(f"a step gives at most {max_outputs} rows of logits")
        if any(segment.start + len(segment.tokens) > context for segment in batch):
            raise ValueError(f"a segment ends within {context} tokens")
        self.page_tables = [
            [_page_table(segment, group, size) for segment in batch]
            for group, size in enumerate(pages)
        ]
        row = outputs = 0
        for n, (tokens, start, _, wanted) in enumerate(batch):
            rows, positions = slice(row, row + len(tokens)), np.arange(len(tokens)) + start
            self.tokens[rows], self.positions[rows] = tokens, positions
            for slots, tables in zip(self.slots, self.page_tables, strict=True):
                slots[rows] = tables[n][positions // PAGE] * PAGE + positions % PAGE
            self.output_rows[outputs : outputs + wanted] = range(rows.stop - wanted, rows.stop)
            row, outputs = rows.stop, outputs + wanted
        self._fill_rotations(self.positions[:row, None])
        return row, outputs

    def _fill_rotations(self, positions: NDArray[np.int64]) -> None:
        for rope, frequencies, start in self._ropes:
            angles, half = positions * frequencies, len(frequencies)
            own = self.rotations[: len(positions), start : start + 2 * half + LANES]
            own[:, :half], own[:, half : 2 * half] = np.cos(angles), np.sin(angles)
            if rope.query_beta:
                own[:, 2 * half :] = query_scales(rope, positions)


def query_scales(rope: Rope, positions: NDArray[np.int64]) -> NDArray[np.float64]:
    return 1 + rope.query_beta * np.log1p(positions // rope.query_period)


def _page_table(segment: Segment, group: int, size: int) -> NDArray[np.int64]:
    needed = pages_for(segment.start + len(segment.tokens))
    if segment.start < 0 or not 0 <= segment.outputs <= len(segment.tokens):
        raise ValueError("a segment's start or outputs are out of range")
    if group >= len(segment.page_tables) or needed > len(segment.page_tables[group]):
        raise ValueError("a segment has too few pages")
    pages = np.array(segment.page_tables[group][:needed], np.int64)
    if pages.min() < 0 or pages.max() >= size:
        raise ValueError("a segment names a page outside the cache")
    return pages
