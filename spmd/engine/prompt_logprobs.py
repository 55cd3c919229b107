"""The log-probabilities of a prompt's own tokens, and a cache of them beside the prefix cache.

The row at one position scores the token at the next. A prefix hit skips rows, so a prompt may start
only after rows whose results it has. These are kept by page, for later prompts that begin alike.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable

from spmd.kernels.backend import PAGE
from spmd.sampling.sampler import Sample

type Key = tuple[bytes, int, int]  # a page's hash, the token after it, and the count of top tokens


class LogprobsCache:
    """The results of the most recently used pages of rows."""

    def __init__(self, pages: int) -> None:
        self._size, self._pages = pages, OrderedDict[Key, list[Sample]]()

    def get(self, key: Key) -> list[Sample] | None:
        if key in self._pages:
            self._pages.move_to_end(key)
        return self._pages.get(key)

    def put(self, key: Key, samples: list[Sample]) -> None:
        self._pages[key] = samples
        if len(self._pages) > self._size:
            self._pages.popitem(last=False)


class PromptLogprobs:
    """One prompt's results so far, for its tokens from `first_scored` on."""

    def __init__(
        self,
        prompt: list[int],
        first_scored: int,
        top: int,
        page_hash: Callable[[int], bytes],
        cache: LogprobsCache,
    ) -> None:
        self.samples: list[Sample] = []
        self.top, self._prompt, self._page_hash, self._cache = top, prompt, page_hash, cache
        self._end = len(prompt) - 1  # the last row gives the answer's first token instead
        self.first_row = min(max(first_scored - 1, 0), self._end)

    @property
    def next_row(self) -> int:
        """The first row whose result has not arrived."""
        return self.first_row + len(self.samples)

    @property
    def is_done(self) -> bool:
        return self.next_row == self._end

    def rows_within(self, start: int, stop: int) -> range:
        """Returns those of a segment's rows whose logits it needs."""
        return range(max(start, self.next_row), min(stop, self._end))

    def add(self, start: int, samples: list[Sample]) -> None:
        """Takes the results of the rows from `start`. After preemption, some come twice."""
        first_page = max(self.next_row // PAGE, -(-self.first_row // PAGE))
        self.samples += samples[self.next_row - start :]
        for page in range(first_page, self.next_row // PAGE):
            offset = page * PAGE - self.first_row
            self._cache.put(self._key(page), self.samples[offset : offset + PAGE])

    def take_cached(self) -> None:
        while (page := self.next_row // PAGE) < self._end // PAGE:
            if not (samples := self._cache.get(self._key(page))):
                return
            self.add(page * PAGE, samples)

    def awaits(self, other: "PromptLogprobs") -> bool:
        """Whether `other` is yet to put in the cache the page that this one needs next."""
        page = self.next_row // PAGE
        is_ahead = other.first_row <= page * PAGE and other.next_row // PAGE <= page
        return is_ahead and page < self.common_pages(other)

    def common_pages(self, other: "PromptLogprobs") -> int:
        """Returns how many of their first pages of rows have the same results."""
        pages = range(min(self._end, other._end) // PAGE)
        return bisect_left(pages, True, key=lambda n: self._key(n) != other._key(n))

    def _key(self, page: int) -> Key:
        return self._page_hash(page), self._prompt[(page + 1) * PAGE], self.top
