"""A step's batch as one array of words, which common.cl reads."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import Capacity, Segment, TopKFilter, pages_for
from spmd.kernels.noise import noise_salts
from spmd.kernels.opencl.device import Device
from spmd.kernels.ops import Program, Rows
from spmd.kernels.step_rows import StepRows

HEADER_WORDS, ROW_WORDS, FILTER_WORDS = len(Rows) + 1, 9, 7
BLOCK_ROWS = 8  # the most in a query block; see attention.cl


class Inputs:
    def __init__(self, device: Device, capacity: Capacity, program: Program) -> None:
        self._rows = rows = StepRows(capacity, program)
        self.rope_starts = rows.rope_starts
        table_words = len(capacity.pages) * pages_for(capacity.context)
        row_words = ROW_WORDS + FILTER_WORDS + rows.rotations.shape[1] + table_words
        size = HEADER_WORDS + capacity.rows * row_words + rows.scans.size
        self.words = device.host_array((size,), np.int32)
        self.buffer = device.allocate(self.words.nbytes, "a step's page tables")
        # The counts that commands are sized by. A command whose count is 0 is skipped.
        self.counts = np.zeros(len(Rows), np.int64)
        self.used, self.filtered, self.unfiltered, self.query_blocks = np.zeros((4, 1), np.int64)
        self.scans = rows.scan_count
        self.scans_if_drafted = np.zeros(1, np.int64)  # the same, or 0 if no row is a draft

    def fill(self, batch: Sequence[Segment], top_k_filters: Sequence[TopKFilter]) -> None:
        rows, filters = self._rows, list(map(_filter_words, top_k_filters))
        count, outputs = self.counts[:] = rows.fill(batch)
        self.filtered[0], self.unfiltered[0] = len(filters), 0 if filters else outputs
        self.scans_if_drafted[0] = self.scans[0] * any(segment.drafts for segment in batch)
        rotations, every = rows.rotations[:count].view(np.int32), np.arange(count)
        tables = [np.stack(own, axis=1).ravel() for own in zip(*rows.page_tables, strict=True)]
        scans = rows.scans[: self.scans[0]].ravel()
        tails: list[NDArray[np.integer]] = [*tables, rotations.ravel(), *filters, scans]
        starts = np.cumsum([HEADER_WORDS + count * ROW_WORDS, *map(len, tails)])
        pages = np.repeat(starts[: len(batch)], [len(segment.tokens) for segment in batch])
        blocks = _query_blocks(rows.positions[:count], pages)
        self.query_blocks[0] = np.count_nonzero(blocks[1])
        records = (
            rows.tokens[:count],
            rows.positions[:count],
            pages,
            starts[len(batch)] + every * rotations.shape[1],
            rows.output_rows[:count],
            starts[len(batch) + 1] + every * FILTER_WORDS,
            *blocks,
            rows.snapshots[:count],
        )
        header = count, outputs, starts[-2]
        self.used[0] = starts[-1]
        self.words[: starts[-1]] = np.concatenate([header, np.ravel(records, "F"), *tails])


def _query_blocks(
    positions: NDArray[np.integer], segments: NDArray[np.integer]
) -> NDArray[np.intp]:
    """Returns each block's first row and its number of rows, padded with empty blocks."""
    is_first = positions % BLOCK_ROWS == 0
    is_first[1:] |= segments[1:] != segments[:-1]
    firsts = [0, *(np.flatnonzero(is_first[1:]) + 1)]
    bounds = np.full(len(positions) + 1, len(positions))
    bounds[: len(firsts)] = firsts
    return np.array([bounds[:-1], bounds[1:] - bounds[:-1]])


def _filter_words(top_k_filter: TopKFilter) -> NDArray[np.int64]:
    """Returns a `TopKFilter` of top_k.cl."""
    bits = np.float32(top_k_filter.temperature).view(np.int32)
    salts = noise_salts(top_k_filter.seed, top_k_filter.position).view(np.int32)
    ids = top_k_filter.first_id, top_k_filter.stop_id
    return np.array([*ids, top_k_filter.k, bits, *salts])
