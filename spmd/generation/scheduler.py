"""Continuous batching: which tokens of which sequences go into the next step.

Sequences that are decoding come first, and prompts fill the rest of the step. When pages run out,
the newest sequence gives up its own and is computed again later, so the oldest always gets on.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from spmd.generation.pages import PagePool, page_key
from spmd.kernels.backend import PAGE, pages_for
from spmd.planning.plan import STEP_ROWS, chunk_rows


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    computed: int = 0  # tokens whose keys and values are in `pages`, or on their way there
    cached: int | None = None  # tokens that the prefix cache had when it first ran
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    is_awaited: bool = False  # whether a step that will give its next token is under way


S = TypeVar("S", bound=Sequence)


class Turn(NamedTuple, Generic[S]):
    """A sequence's part in a step."""

    sequence: S
    start: int
    stop: int
    pages: list[int]
    is_last: bool  # whether it reaches the sequence's end, and so gives a token


class Scheduler(Generic[S]):
    def __init__(
        self, pages: int, most_running: int, stages: int = 1, spare_tokens: int = 0
    ) -> None:
        """A decoding sequence gets room for `spare_tokens` of draft, if pages are free."""
        self.pool = PagePool(pages)
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # the oldest first
        self._most_running, self._stages, self._spare = most_running, stages, spare_tokens

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: S) -> None:
        """It must never grow past what the whole pool holds."""
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Turn[S]]:
        """In a pipeline, a step takes its part of the work, so that every stage has one."""
        turns, decoding = list[Turn[S]](), [each for each in self.running if _left(each) <= 1]
        most_decodes = min(-(-len(decoding) // self._stages), STEP_ROWS)
        for sequence in decoding:
            if len(turns) < most_decodes and _left(sequence) == 1 and self._make_room(sequence):
                turns.append(self._take(sequence, 1))
        prompts = deque(each for each in self.running if _left(each) > 1)
        longest = max(
            (len(each.tokens) for each in (*prompts, *islice(self.waiting, 1))), default=0
        )
        rows = min(chunk_rows(longest, self._stages), STEP_ROWS - len(turns))
        while rows > 0 and (next_up := prompts.popleft() if prompts else self._admit()) is not None:
            turns.append(self._take(next_up, min(rows, _left(next_up))))
            rows -= turns[-1].stop - turns[-1].start
        return turns

    def extend(self, sequence: S, tokens: list[int]) -> None:
        """With what its last turn gave. All but the last were its draft, and so are computed."""
        sequence.tokens += tokens
        sequence.is_awaited = False
        if sequence.pages:  # unless it was preempted meanwhile
            self._advance(sequence, len(tokens) - 1)

    def _take(self, sequence: S, count: int) -> Turn[S]:
        start = sequence.computed
        self._advance(sequence, count)
        sequence.is_awaited = not _left(sequence)
        return Turn(sequence, start, start + count, list(sequence.pages), sequence.is_awaited)

    def _advance(self, sequence: S, count: int) -> None:
        """Steps run in order, so a page can be shared as soon as its last row is in one."""
        for n in range(sequence.computed // PAGE, (sequence.computed + count) // PAGE):
            self.pool.publish(sequence.pages[n], _key(sequence, n))
        sequence.computed += count

    def _make_room(self, sequence: S) -> bool:
        """For its next token, at the cost of newer sequences or else of its own place."""
        while sequence.pages and len(sequence.pages) < pages_for(len(sequence.tokens)):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
            else:
                self.waiting.appendleft(self.running[-1])
                self._stop(self.running[-1])
        is_tight = 0 < len(sequence.pages) < pages_for(len(sequence.tokens) + self._spare)
        if is_tight and self.pool.available >= len(self.running):
            sequence.pages.append(self.pool.allocate())
        return bool(sequence.pages)

    def _admit(self) -> S | None:
        """The first in line, if its prompt leaves every running sequence a page to grow into."""
        if (
            not self.waiting
            or len(self.running) >= self._most_running
            or self.waiting[0].is_awaited
        ):
            return None
        sequence, pages = self.waiting[0], list[int]()
        for n in range((len(sequence.tokens) - 1) // PAGE):  # the last token must run, for logits
            if (page := self.pool.share(_key(sequence, n))) is None:
                break
            pages.append(page)
        missing = pages_for(len(sequence.tokens)) - len(pages)
        if missing + len(self.running) > self.pool.available:
            self.pool.release(pages)
            return None
        sequence.computed = len(pages) * PAGE
        sequence.cached = sequence.computed if sequence.cached is None else sequence.cached
        sequence.pages = pages + [self.pool.allocate() for _ in range(missing)]
        self.running.append(self.waiting.popleft())
        return sequence

    def _stop(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0


def _left(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


def _key(sequence: Sequence, page: int) -> bytes:
    keys = sequence.keys
    for n in range(len(keys), page + 1):
        keys.append(page_key(keys[-1] if keys else b"", sequence.tokens[n * PAGE : (n + 1) * PAGE]))
    return keys[page]
