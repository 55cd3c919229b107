"""What a sequence holds in one group of the KV cache: all of its pages, or a window of them."""

from collections import Counter
from collections.abc import Iterator

from spmd.engine.page_pool import PagePool
from spmd.engine.sequence import PageTable, Sequence
from spmd.kernels.backend import PAGE, pages_for
from spmd.planner.cache_size import LOOKBACK_PAGES, window_pages


class FullAttentionGroup:
    """Layers that attend to every position. A prompt gets all of its pages when it is admitted.

    If ranks take turns to hold a sequence's pages, each of the `period` turns has its own pool.
    """

    def __init__(self, pages: int, period: int = 1) -> None:
        self.pools = [PagePool(range(turn, pages, period)) for turn in range(period)]

    def hits(self, sequence: Sequence) -> Iterator[int]:
        """Yields each length, in pages, of a prefix after which the sequence could start."""
        for index in range(sequence.reusable_pages):
            if self._find(sequence, index) is None:
                return
            yield index + 1

    def can_admit(self, sequence: Sequence, hit: int, keep_free: int) -> bool:
        """Whether `admit` would find its pages, and leave so many free."""
        shared, new = (
            self._cached_pages(sequence, hit),
            range(hit, self._admitted_pages(sequence, hit)),
        )
        revived = [page for page in shared if self._pool(page).is_free(page)]
        taken = Counter(map(self._pool, [*revived, *new]))
        fits = all(count <= pool.available for pool, count in taken.items())
        return fits and taken.total() + keep_free <= self._available

    def admit(self, sequence: Sequence, hit: int) -> PageTable:
        """Returns a table that starts with a cached prefix of `hit` pages."""
        shared = self._cached_pages(sequence, hit)
        for page in shared:
            self._pool(page).share(page)
        skipped = hit - len(shared)
        table = PageTable([0] * skipped + shared, skipped)
        self.grow(table, self._admitted_pages(sequence, hit))
        return table

    def grow(self, table: PageTable, pages: int, keep_free: int = 0) -> None:
        """Lengthens a table to `pages`, or as far as the pool allows."""
        for index in range(
            len(table.pages), min(pages, len(table.pages) + self._available - keep_free)
        ):
            if not self._pool(index).available:
                return
            table.pages.append(self._pool(index).allocate())

    def commit(self, sequence: Sequence, table: PageTable, filled: range) -> None:
        """Takes note of the pages that have just become full."""
        for index in filled:
            self._pool(index).publish(table.pages[index], sequence.page_hash(index))

    def free(self, sequence: Sequence, table: PageTable) -> None:
        """Later pages will be evicted first, as they are of no use without the earlier ones."""
        for index in reversed(range(table.first_held, len(table.pages))):
            self._release(sequence, table, index, retains=True)

    @property
    def _available(self) -> int:
        return sum(pool.available for pool in self.pools)

    def _pool(self, page: int) -> PagePool:
        """Takes a page's id, or its index in a sequence: both give the same pool."""
        return self.pools[page % len(self.pools)]

    def _find(self, sequence: Sequence, index: int) -> int | None:
        return self._pool(index).find(sequence.page_hash(index))

    def _first_needed(self, pages: int) -> int:
        """Returns the first page that is read by the token after a prefix of so many pages."""
        return 0

    def _admitted_pages(self, sequence: Sequence, hit: int) -> int:
        """Returns the length of a newly admitted sequence's table."""
        return pages_for(len(sequence.tokens))

    def _cached_pages(self, sequence: Sequence, hit: int) -> list[int]:
        found = (self._find(sequence, index) for index in range(self._first_needed(hit), hit))
        return [page for page in found if page is not None]

    def _release(self, sequence: Sequence, table: PageTable, index: int, retains: bool) -> None:
        page, pool = table.pages[index], self._pool(index)
        if retains and index < sequence.computed // PAGE:
            # An equal page may have stood in the prefix cache in its place, and been evicted since.
            pool.publish(page, sequence.page_hash(index))
            pool.retain(sequence.page_hash(index))
        pool.release(page)


class SlidingWindowGroup(FullAttentionGroup):
    """Layers that attend to the last `window` positions.

    A sequence is admitted with one window of pages, takes more as its steps need them, and
    releases those that have slid out. A prefix hit needs the whole window before it, so the prefix
    cache retains the windows before a sequence's branch points and before its end.
    """

    def __init__(self, pages: int, window: int) -> None:
        super().__init__(pages)
        self._window = window

    def hits(self, sequence: Sequence) -> Iterator[int]:
        last_missing = -1
        for index in range(sequence.reusable_pages):
            if self._find(sequence, index) is None:
                last_missing = index
            elif last_missing < self._first_needed(index + 1):
                yield index + 1

    def commit(self, sequence: Sequence, table: PageTable, filled: range) -> None:
        super().commit(sequence, table, filled)
        # A chat's next turn branches near the prompt's end if the template rewrites the answer.
        end = (sequence.prompt_length - 1) // PAGE
        branch_points = {*sequence.branch_points, end - LOOKBACK_PAGES, end}
        while (index := table.first_held) < self._first_needed(filled.stop - LOOKBACK_PAGES):
            retains = any(self._first_needed(n) <= index < n for n in branch_points)
            self._release(sequence, table, index, retains)
            table.first_held += 1

    def _first_needed(self, pages: int) -> int:
        return max(pages * PAGE - self._window + 1, 0) // PAGE

    def _admitted_pages(self, sequence: Sequence, hit: int) -> int:
        one_window = self._first_needed(hit) + window_pages(self._window)
        return min(super()._admitted_pages(sequence, hit), one_window)
