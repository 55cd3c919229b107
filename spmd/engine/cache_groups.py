"""What a sequence holds in one group of the KV cache: all of its pages, or a window of them."""

from collections.abc import Iterator

from spmd.engine.page_pool import PagePool
from spmd.engine.sequence import PageTable, Sequence
from spmd.kernels.backend import PAGE, pages_for
from spmd.planner.cache_size import LOOKBACK_PAGES, window_pages


class FullAttentionGroup:
    """Layers that attend to every position. A prompt gets all of its pages when it is admitted."""

    def __init__(self, pages: int) -> None:
        self.pool = PagePool(pages)

    def hits(self, sequence: Sequence) -> Iterator[int]:
        """Yields each length, in pages, of a prefix after which the sequence could start."""
        for index in range(sequence.reusable_pages):
            if self.pool.find(sequence.page_hash(index)) is None:
                return
            yield index + 1

    def pages_to_admit(self, sequence: Sequence, hit: int) -> int:
        """Returns how many free pages `admit` would take."""
        shared = self._cached_pages(sequence, hit)
        return sum(map(self.pool.is_free, shared)) + self._admitted_pages(sequence, hit) - hit

    def admit(self, sequence: Sequence, hit: int) -> PageTable:
        """Returns a table that starts with a cached prefix of `hit` pages."""
        shared = self._cached_pages(sequence, hit)
        for page in shared:
            self.pool.share(page)
        skipped = hit - len(shared)
        table = PageTable([0] * skipped + shared, skipped)
        self.grow(table, self._admitted_pages(sequence, hit))
        return table

    def grow(self, table: PageTable, pages: int, keep_free: int = 0) -> None:
        """Lengthens a table to `pages`, or as far as the pool allows."""
        while len(table.pages) < pages and self.pool.available > keep_free:
            table.pages.append(self.pool.allocate())

    def commit(self, sequence: Sequence, table: PageTable, filled: range) -> None:
        """Takes note of the pages that have just become full."""
        for index in filled:
            self.pool.publish(table.pages[index], sequence.page_hash(index))

    def free(self, sequence: Sequence, table: PageTable) -> None:
        """Later pages will be evicted first, as they are of no use without the earlier ones."""
        for index in reversed(range(table.first_held, len(table.pages))):
            self._release(sequence, table, index, retains=True)

    def _first_needed(self, pages: int) -> int:
        """Returns the first page that is read by the token after a prefix of so many pages."""
        return 0

    def _admitted_pages(self, sequence: Sequence, hit: int) -> int:
        """Returns the length of a newly admitted sequence's table."""
        return pages_for(len(sequence.tokens))

    def _cached_pages(self, sequence: Sequence, hit: int) -> list[int]:
        hashes = map(sequence.page_hash, range(self._first_needed(hit), hit))
        return [page for page in map(self.pool.find, hashes) if page is not None]

    def _release(self, sequence: Sequence, table: PageTable, index: int, retains: bool) -> None:
        page = table.pages[index]
        if retains and index < sequence.computed // PAGE:
            # An equal page may have stood in the prefix cache in its place, and been evicted since.
            self.pool.publish(page, sequence.page_hash(index))
            self.pool.retain(sequence.page_hash(index))
        self.pool.release(page)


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
            if self.pool.find(sequence.page_hash(index)) is None:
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
