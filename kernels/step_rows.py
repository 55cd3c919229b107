"""A batch as arrays, with an entry for each row of the step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import MAX_DRAFT, PAGE, Capacity, Segment, StateSlots, pages_for
from spmd.kernels.formats import LANES
from spmd.kernels.ops import Program, Rope

NO_SLOT = -1


class Scan(NamedTuple):
    """A segment, as the kernels with a recurrent state read it. See `StateSlots`."""

    row: int
    rows: int
    drafts: int
    slot: int
    source: int  # NO_SLOT for zeros
    accepted: int


class StepRows:
    def __init__(self, capacity: Capacity, program: Program) -> None:
        self._capacity, self._is_recurrent, ropes = capacity, bool(program.states), program.ropes
        self.tokens, self.positions, self.output_rows = np.zeros((3, capacity.rows), np.int64)
        # For each group of caches: each row's cache slot, and each segment's page table.
        self.slots = np.zeros((len(capacity.pages), capacity.rows), np.int64)
        self.page_tables: list[list[NDArray[np.int64]]] = []
        self._periods = {(c.group, c.shard.period) for c in program.caches if c.shard.is_split}
        # For each rope, a row has its cosines, its sines, and a vector of its queries' scale.
        starts = list(accumulate((2 * len(each.frequencies) + LANES for each in ropes), initial=0))
        self.rope_starts = dict(zip(ropes, starts, strict=False))
        self.rotations = np.ones((capacity.rows, starts[-1]), np.float32)
        self._ropes = [(rope, np.array(rope.frequencies), self.rope_starts[rope]) for rope in ropes]
        # If the program has recurrent state: each segment, and the snapshot after each row.
        self.scans = np.zeros((capacity.sequences, len(Scan._fields)), np.int64)
        self.scan_count = np.zeros(1, np.int64)
        self.snapshots = np.zeros(capacity.rows, np.int64)

    def fill(self, batch: Sequence[Segment]) -> tuple[int, int]:
        """Fills the arrays, and returns the count of each kind of `ops.Rows`.

        Kernels check nothing, so a batch that would reach outside their memory stops here.
        """
        max_rows, pages, max_outputs, context, *_ = self._capacity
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
        for group, period in self._periods:
            if any(
                ((each - np.arange(len(each))) % period).any() for each in self.page_tables[group]
            ):
                raise ValueError("a segment names a page that another rank holds")
        # Lists are faster here: a step leaves the caches cold, and NumPy has much code to fetch.
        tokens, positions, output_rows = list[int](), list[int](), list[int]()
        for segment in batch:
            tokens.extend(segment.tokens)
            positions += _positions(segment)
            output_rows += range(len(positions) - segment.outputs, len(positions))
        rows, outputs = len(positions), len(output_rows)
        self.tokens[:rows], self.positions[:rows] = tokens, positions
        self.output_rows[:outputs] = output_rows
        for group in range(len(pages)):
            self.slots[group, :rows] = [
                segment.page_tables[group][position // PAGE] * PAGE + position % PAGE
                for segment in batch
                for position in _positions(segment)
            ]
        self._fill_rotations(self.positions[:rows, None])
        if self._is_recurrent:
            self._fill_scans(batch)
        return rows, outputs

    def _fill_scans(self, batch: Sequence[Segment]) -> None:
        states, row = [segment.state or StateSlots() for segment in batch], 0
        _check_slots(states, self._capacity)
        self.scan_count[0], self.snapshots[:] = len(batch), NO_SLOT
        for n, (segment, state) in enumerate(zip(batch, states, strict=True)):
            rows, source = len(segment.tokens), state.first_read if segment.start else NO_SLOT
            if not 0 <= segment.drafts <= min(rows, MAX_DRAFT):
                raise ValueError("a segment has too many draft tokens")
            self.scans[n] = Scan(row, rows, segment.drafts, state.slot, source, state.accepted)
            for length, slot in state.snapshots:
                if 0 < length - segment.start <= rows:
                    self.snapshots[row + length - segment.start - 1] = slot
            row += rows

    def _fill_rotations(self, positions: NDArray[np.int64]) -> None:
        for rope, frequencies, start in self._ropes:
            angles, half = positions * frequencies, len(frequencies)
            own = self.rotations[: len(positions), start : start + 2 * half + LANES]
            own[:, :half], own[:, half : 2 * half] = np.cos(angles), np.sin(angles)
            if rope.gain != 1:
                own[:, : 2 * half] *= np.tile(pair_gains(rope), 2)
            if rope.query_beta:
                own[:, 2 * half :] = query_scales(rope, positions)


def pair_gains(rope: Rope) -> NDArray[np.float64]:
    return np.where(np.array(rope.frequencies) != 0, rope.gain, 1.0)


def query_scales(rope: Rope, positions: NDArray[np.int64]) -> NDArray[np.float64]:
    return 1 + rope.query_beta * np.log1p(positions // rope.query_period)


def _check_slots(states: Sequence[StateSlots], capacity: Capacity) -> None:
    own, spare = range(capacity.sequences), range(capacity.sequences + capacity.snapshots)
    spare = spare[capacity.sequences :]
    written = [state.slot for state in states]
    copies = [slot for state in states for _, slot in state.snapshots]
    restored = [state.source for state in states if state.source is not None]
    if not (all(n in own for n in written) and all(n in spare for n in copies + restored)):
        raise ValueError("a segment names a slot outside the recurrent state")
    if len({*written, *copies}) < len(written + copies) or {*copies} & {*restored}:
        raise ValueError("a slot of recurrent state is written while another segment uses it")
    if not all(0 <= state.accepted <= MAX_DRAFT for state in states):
        raise ValueError("a segment accepts too many draft tokens")


def _positions(segment: Segment) -> range:
    return range(segment.start, segment.start + len(segment.tokens))


def _page_table(segment: Segment, group: int, size: int) -> NDArray[np.int64]:
    needed = pages_for(segment.start + len(segment.tokens))
    if segment.start < 0 or not 0 <= segment.outputs <= len(segment.tokens):
        raise ValueError("a segment's start or outputs are out of range")
    if group >= len(segment.page_tables) or needed > len(segment.page_tables[group]):
        raise ValueError("a segment has too few pages")
    pages = segment.page_tables[group][:needed]
    if min(pages) < 0 or max(pages) >= size:
        raise ValueError("a segment names a page outside the cache")
    return np.array(pages, np.int64)
