"""What an MTP head's rows need besides their tokens: the hidden state of the position before.

The head's row at a position depends only on the tokens up to there, so its KV cache uses the
target model's page tables, and is shared and freed with the target's pages. Each rank of the head
keeps the hidden states itself, so they never travel. A running sequence is known by its slot.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spmd.kernels.backend import MAX_DRAFT, PAGE, Segment
from spmd.kernels.formats import Floats
from spmd.kernels.runtime.pool import allocate

LATEST_ROWS = MAX_DRAFT + 2  # a draft's, its first token's, and the one before


class HiddenStates:
    """The hidden states that a segment can start from.

    A sequence goes on from one of its latest rows, or starts at the end of a page that the prefix
    cache had. Segments have the head's page table alone.
    """

    def __init__(self, hidden: int, pages: int, sequences: int) -> None:
        self._page_ends = allocate((pages, hidden), np.float32, is_sparse=True)
        self._latest = allocate((sequences, LATEST_ROWS, hidden), np.float32, is_sparse=True)

    def before(self, segment: Segment, slot: int) -> Floats:
        page, offset = divmod(segment.start, PAGE)
        if offset:
            return np.array(self._latest[slot, (segment.start - 1) % LATEST_ROWS])
        last = self._page_ends[segment.page_tables[0][page - 1]]
        return np.array(last) if page else np.zeros_like(last)

    def keep(self, segment: Segment, slot: int, hidden: Floats) -> None:
        """Takes a state for each of the segment's rows."""
        positions = np.arange(len(hidden)) + segment.start
        self._latest[slot, positions[-LATEST_ROWS:] % LATEST_ROWS] = hidden[-LATEST_ROWS:]
        for row in range(PAGE - 1 - segment.start % PAGE, len(hidden), PAGE):
            self._page_ends[segment.page_tables[0][positions[row] // PAGE]] = hidden[row]


class HeadRows(NamedTuple):
    """Consecutive rows of one sequence, for the head to run."""

    segment: Segment
    previous_hidden: Floats

    @property
    def enters_a_page(self) -> bool:
        """If so, it may overwrite what another sequence, which had that page before, has queued."""
        return -self.segment.start % PAGE < len(self.segment.tokens)

    def followed_by(self, later: "HeadRows") -> "HeadRows":
        """Joins the two. Rows from where `later` starts are dropped, as they were rejected."""
        own, kept = self.segment, later.segment.start - self.segment.start
        tokens = [*own.tokens[:kept], *later.segment.tokens]
        hidden = np.concatenate([self.previous_hidden[:kept], later.previous_hidden])
        return HeadRows(later.segment._replace(tokens=tokens, start=own.start), hidden)


def count_rows(queued: Iterable[HeadRows]) -> int:
    return sum(len(each.previous_hidden) for each in queued)
