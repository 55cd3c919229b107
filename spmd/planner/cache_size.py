"""How many pages or slots each group of the cache gets. Loading and the planner both ask here."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.backend import MAX_DRAFT, pages_for
from spmd.parallel.plan import STEP_ROWS

# A sequence keeps this many pages from before its window, so that a later request that branches
# off a little before its end still finds a whole window.
LOOKBACK_PAGES = 1


class PoolSize(NamedTuple):
    """The pool of one cache group."""

    window: int | None
    pages: int
    period: int = 1  # of the turns in which ranks hold a sequence's pages; see `ops.CacheShard`


class StatePoolSize(NamedTuple):
    """The slots of recurrent state."""

    sequences: int
    snapshots: int

    def bytes[Bytes: (float, NDArray[np.float64])](
        self, slot_bytes: Bytes, draft_row_bytes: Bytes
    ) -> Bytes:
        drafts = self.sequences * MAX_DRAFT * draft_row_bytes
        return (self.sequences + self.snapshots) * slot_bytes + drafts


def window_pages(window: int) -> int:
    """Returns the most pages that a sequence holds in a windowed group to decode a token."""
    return pages_for(window) + 1 + LOOKBACK_PAGES  # a window need not start where a page does


def pool_pages(window: int | None, cache_tokens: int, sequences: int, spare_tokens: int = 0) -> int:
    """Returns the size of a group's pool, for a job that runs up to `sequences` at once.

    A windowed group has three windows for each sequence: the one in use, and for the prefix cache
    those at the end of its prompt and of a shared prefix. Until the prompt has been computed, the
    room of its last window takes the rows of a step. `spare_tokens` are added to the prefix cache.
    """
    full = pages_for(cache_tokens)
    if window is None:
        return full
    one_window = window_pages(window)
    per_sequence = 2 * one_window + max(one_window, pages_for(STEP_ROWS))
    return min(sequences * per_sequence + pages_for(spare_tokens), full)
