"""Which pages of the KV cache each sequence holds, and which prefixes can be used again.

Layers that keep the same kind of state form a group, with a pool of pages and a page table for
each sequence, or with slots of recurrent state. This file only counts pages and slots: what they
hold is in the backends.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable

from spmd.engine.cache_groups import FullAttentionGroup, SlidingWindowGroup
from spmd.engine.recurrent_group import RecurrentGroup
from spmd.engine.sequence import Sequence
from spmd.kernels.backend import PAGE, StateSlots, pages_for
from spmd.planner.cache_size import PoolSize, StatePoolSize

MAX_SEEN_PAGES = 1 << 14  # whose hashes are remembered, to find where requests branch


class KVCacheManager:
    def __init__(self, pools: Iterable[PoolSize], states: StatePoolSize | None = None) -> None:
        self.groups = [
            SlidingWindowGroup(pages, window) if window else FullAttentionGroup(pages, period)
            for window, pages, period in pools
        ]
        self.recurrent = RecurrentGroup(states) if states else None
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # these outlast their pages

    @property
    def usage(self) -> float:
        """The part of the fullest pool that sequences hold."""
        return max(1 - pool.available / pool.size for group in self.groups for pool in group.pools)

    def admit(self, sequence: Sequence, keep_free: int = 0) -> bool:
        """Starts a sequence after the longest prefix that every group has cached.

        Returns False, and takes nothing, if a group would have fewer than `keep_free` pages left.
        """
        if self.recurrent and not self.recurrent.has_free_slot:
            return False
        every = [group for group in (*self.groups, self.recurrent) if group]
        hit = max(set.intersection(*({0, *group.hits(sequence)} for group in every)))
        if not all(group.can_admit(sequence, hit, keep_free) for group in self.groups):
            return False
        sequence.tables = [group.admit(sequence, hit) for group in self.groups]
        sequence.computed = hit * PAGE
        if sequence.cached is None:
            sequence.cached, sequence.prompt_length = sequence.computed, len(sequence.tokens)
            sequence.branch_points |= {hit, self._seen_pages(sequence)}
        sequence.state = self.recurrent.admit(sequence, hit) if self.recurrent else None
        return True

    def allocate_slots(self, sequence: Sequence, length: int, keep_free: int = 0) -> int:
        """Takes pages for a sequence to reach `length`. Returns how much of that it can reach."""
        pages = pages_for(length)
        for group, table in zip(self.groups, sequence.tables, strict=True):
            if len(table.pages) < pages:
                group.grow(table, pages, keep_free)
                length = min(length, len(table.pages) * PAGE)
        if self.recurrent and sequence.state:
            self.recurrent.reserve_snapshots(sequence, sequence.state, length)
        return length

    def state_slots(self, sequence: Sequence, stop: int) -> StateSlots | None:
        """For the segment that will be run next, from `computed` to `stop` and then any drafts."""
        if not (self.recurrent and sequence.state):
            return None
        return self.recurrent.slots_for_segment(sequence.state, sequence.computed, stop)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Counts more tokens as computed. They must be final, which a draft token is not.

        Steps run in order, so this may be called as soon as their step has all of its pages: only
        a later step can then share a page that they fill, or overwrite one that has slid out.
        """
        filled = range(sequence.computed // PAGE, (sequence.computed + count) // PAGE)
        sequence.computed += count
        if self.recurrent and sequence.state and count:
            self.recurrent.commit(sequence, sequence.state)
        if not filled:
            return
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.commit(sequence, table, filled)
        self._seen.update(dict.fromkeys(map(sequence.page_hash, filled)))
        while len(self._seen) > MAX_SEEN_PAGES:
            self._seen.popitem(last=False)

    def free(self, sequence: Sequence) -> None:
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.free(sequence, table)
        if self.recurrent and sequence.state:
            self.recurrent.free(sequence.state)
        sequence.tables, sequence.state, sequence.computed = [], None, 0

    def retain_common_prefix(self, running: Sequence, waiting: Sequence) -> None:
        """Has `running` leave in the prefix cache what `waiting` needs to start where they part."""
        pages = range(min(waiting.reusable_pages, len(running.tokens) // PAGE))
        common = bisect_left(
            pages, True, key=lambda n: running.page_hash(n) != waiting.page_hash(n)
        )
        running.branch_points.add(common)

    def _seen_pages(self, sequence: Sequence) -> int:
        """Returns the length of the longest prefix that was computed before, cached or not."""
        lengths = range(sequence.reusable_pages, 0, -1)
        return next((n for n in lengths if sequence.page_hash(n - 1) in self._seen), 0)
