"""A step's batch as one array of words, which common.cl reads."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import Capacity, Segment, TopKFilter, pages_for
from spmd.kernels.noise import noise_salts
from spmd.kernels.opencl.device import Device
from spmd.kernels.ops import Program, Rows
from spmd.kernels.runtime.pool import allocate
from spmd.kernels.step_rows import StepRows

ROW_WORDS, FILTER_WORDS = 6, 7


class Inputs:
    def __init__(self, device: Device, capacity: Capacity, program: Program) -> None:
        self._rows = rows = StepRows(capacity, program)
        self.rope_starts = rows.rope_starts
        table_words = len(capacity.pages) * pages_for(capacity.context)
        row_words = ROW_WORDS + FILTER_WORDS + rows.rotations.shape[1] + table_words
        self.words = allocate((len(Rows) + capacity.rows * row_words,), np.int32)
        self.buffer = device.allocate(self.words.nbytes, "a step's page tables")
        # The counts that commands are sized by. A command whose count is 0 is skipped.
        counts = np.zeros(len(Rows) + 3, np.int64)
        self.counts, self.used, self.filtered, self.unfiltered = np.split(counts, [2, 3, 4])

    def fill(self, batch: Sequence[Segment], top_k_filters: Sequence[TopKFilter]) -> None:
        rows, filters = self._rows, list(map(_filter_words, top_k_filters))
        count, outputs = self.counts[:] = rows.fill(batch)
        self.filtered[0], self.unfiltered[0] = len(filters), 0 if filters else outputs
        rotations, every = rows.rotations[:count].view(np.int32), np.arange(count)
        tables = [np.stack(own, axis=1).ravel() for own in zip(*rows.page_tables, strict=True)]
        tails: list[NDArray[np.integer]] = [*tables, rotations.ravel(), *filters]
        starts = np.cumsum([len(Rows) + count * ROW_WORDS, *map(len, tails)])
        records = (
            rows.tokens[:count],
            rows.positions[:count],
            np.repeat(starts[: len(batch)], [len(segment.tokens) for segment in batch]),
            starts[len(batch)] + every * rotations.shape[1],
            rows.output_rows[:count],
            starts[len(batch) + 1] + every * FILTER_WORDS,
        )
        self.used[0] = starts[-1]
        self.words[: starts[-1]] = np.concatenate([self.counts, np.ravel(records, "F"), *tails])


def _filter_words(top_k_filter: TopKFilter) -> NDArray[np.int64]:
    """Returns a `TopKFilter` of top_k.cl."""
    bits = np.float32(top_k_filter.temperature).view(np.int32)
    salts = noise_salts(top_k_filter.seed, top_k_filter.position).view(np.int32)
    ids = top_k_filter.first_id, top_k_filter.stop_id
    return np.array([*ids, top_k_filter.k, bits, *salts])
