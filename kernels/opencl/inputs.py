"""A step's batch as one array of words, which common.cl reads."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import Capacity, Segment, TopKFilter
from spmd.kernels.noise import noise_salts
from spmd.kernels.opencl.device import Device
from spmd.kernels.ops import Rows
from spmd.kernels.runtime.pool import allocate
from spmd.kernels.step_rows import StepRows

ROW_WORDS = SIEVE_WORDS = 7


class Inputs:
    def __init__(
        self, device: Device, capacity: Capacity, frequencies: NDArray[np.float64]
    ) -> None:
        self._rows = StepRows(capacity, frequencies)
        most = ROW_WORDS + SIEVE_WORDS + 2 * len(frequencies) + capacity.pages
        self.words = allocate((len(Rows) + capacity.rows * most,), np.int32)
        self.buffer = device.allocate(self.words.nbytes, "a step's page tables")
        # What the size of a command may be a multiple of.
        counts = np.zeros(len(Rows) + 3, np.int64)
        self.counts, self.used, self.sifted, self.unsifted = np.split(counts, [2, 3, 4])

    def fill(self, batch: Sequence[Segment], top_k_filters: Sequence[TopKFilter]) -> None:
        rows = self._rows
        count, outputs = self.counts[:] = rows.fill(batch)
        self.sifted[0], self.unsifted[0] = len(top_k_filters), 0 if top_k_filters else outputs
        turns, every = rows.turns[:count].view(np.int32), np.arange(count)
        tails: list[NDArray[np.integer]]
        tails = [*rows.page_tables, turns.ravel(), *map(_sieve_words, top_k_filters)]
        starts = np.cumsum([len(Rows) + count * ROW_WORDS, *map(len, tails)])
        records = (
            rows.tokens[:count],
            rows.positions[:count],
            rows.slots[:count],
            np.repeat(starts[: len(batch)], [len(segment.tokens) for segment in batch]),
            starts[len(batch)] + every * turns[0].size,
            rows.output_rows[:count],
            starts[len(batch) + 1] + every * SIEVE_WORDS,
        )
        self.used[0] = starts[-1]
        self.words[: starts[-1]] = np.concatenate([self.counts, np.ravel(records, "F"), *tails])


def _sieve_words(top_k_filter: TopKFilter) -> NDArray[np.int64]:
    bits = np.float32(top_k_filter.temperature).view(np.int32)
    salts = noise_salts(top_k_filter.seed, top_k_filter.position).view(np.int32)
    return np.array([top_k_filter.first_id, top_k_filter.stop_id, top_k_filter.best, bits, *salts])
