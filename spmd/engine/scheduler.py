"""Continuous batching: which tokens of which sequences go into the next step.

Sequences that are decoding come first, and prompts fill the rest of the step. The sequences of one
client's request form a group, and groups share the batch equally. When pages run out, the newest
sequence of the largest group is preempted and computed again later, so the oldest always gets on.
"""

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from spmd.engine.pages import PagePool, page_key
from spmd.kernels.backend import PAGE, pages_for
from spmd.parallel.plan import STEP_ROWS, chunk_rows

OLDEST_PROMPT_SHARE = 0.25  # of a step's prefill rows, so that short prompts cannot starve it


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    group: Hashable = field(default_factory=object)
    salt: bytes = b""  # sequences share pages only if this is equal
    computed: int = 0  # tokens whose keys and values are in `pages`, or on their way there
    cached: int | None = None  # tokens that the prefix cache had when it first ran
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    last_turn: int = 0  # the higher, the more recently it was in a step
    is_awaited: bool = False  # whether a step that will give its next token is under way


S = TypeVar("S", bound=Sequence)


class ScheduledSequence(NamedTuple, Generic[S]):
    """A sequence's part in a step."""

    sequence: S
    start: int
    stop: int
    pages: list[int]
    is_last: bool  # whether it reaches the sequence's end, and so gives a token


class Scheduler(Generic[S]):
    def __init__(
        self, pages: int, max_running: int, stages: int = 1, spare_tokens: int = 0
    ) -> None:
        """A decoding sequence gets room for `spare_tokens` of draft, if pages are free."""
        self.pool = PagePool(pages)
        self.running: list[S] = []  # the oldest first
        self.waiting, self._turns = 0, itertools.count()
        self._queues: OrderedDict[Hashable, deque[S]] = OrderedDict()  # by group
        self._group_sizes: Counter[Hashable] = Counter()  # counting running sequences only
        self._max_running, self._stages, self._spare = max_running, stages, spare_tokens

    def __len__(self) -> int:
        return self.waiting + len(self.running)

    def add(self, sequence: S) -> None:
        """It must never grow past what the whole pool holds."""
        self._queues.setdefault(sequence.group, deque()).append(sequence)
        self.waiting += 1

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self._queues.get(sequence.group, ()):
            self._dequeue(sequence)

    def schedule(
        self, max_rows: int = STEP_ROWS, max_prefill: int = STEP_ROWS
    ) -> list[ScheduledSequence[S]]:
        """In a pipeline, a step takes its part of the work, so that every stage has one."""
        decoding = [each for each in self.running if _left(each) <= 1]
        for sequence in decoding:
            if _left(sequence) == 1:
                self._make_room(sequence)
        self._admit_all()
        decoding = [each for each in decoding if each.pages and _left(each) <= 1]
        prompts = [each for each in self.running if _left(each) and each not in decoding]
        kept_for_prompts = min(sum(map(_left, prompts)), max_prefill, -(-max_rows // 2))
        max_decodes = min(-(-len(decoding) // self._stages), max_rows - kept_for_prompts)
        ready = _in_turn([each for each in decoding if _left(each)], max_decodes)
        longest = max((len(each.tokens) for each in prompts), default=0)
        rows = min(chunk_rows(longest, self._stages), max_rows - len(ready), max_prefill)
        counts = dict.fromkeys(ready, 1) | _share_rows(prompts, rows)
        return [self._take(sequence, count) for sequence, count in counts.items() if count]

    def extend(self, sequence: S, tokens: list[int]) -> None:
        """With what its last turn gave. All but the last were its draft, and so are computed."""
        sequence.tokens += tokens
        sequence.is_awaited = False
        if sequence.pages:  # unless it was preempted meanwhile
            self._advance(sequence, len(tokens) - 1)

    def _take(self, sequence: S, count: int) -> ScheduledSequence[S]:
        start, sequence.last_turn = sequence.computed, next(self._turns)
        self._advance(sequence, count)
        sequence.is_awaited = not _left(sequence)
        return ScheduledSequence(
            sequence, start, start + count, list(sequence.pages), sequence.is_awaited
        )

    def _advance(self, sequence: S, count: int) -> None:
        """Steps run in order, so a page can be shared as soon as its last row is in one."""
        for n in range(sequence.computed // PAGE, (sequence.computed + count) // PAGE):
            self.pool.publish(sequence.pages[n], _key(sequence, n))
        sequence.computed += count

    def _make_room(self, sequence: S) -> None:
        """For its next token, at the cost of other sequences or else of its own place."""
        while sequence.pages and len(sequence.pages) < pages_for(len(sequence.tokens)):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
            else:
                self._preempt(self._victim())
        is_tight = 0 < len(sequence.pages) < pages_for(len(sequence.tokens) + self._spare)
        if is_tight and self.pool.available >= len(self.running):
            sequence.pages.append(self.pool.allocate())

    def _admit_all(self) -> None:
        """Starts waiting sequences, always from the group that has the fewest running."""
        # So many are enough to include a batch of groups that have none running.
        groups = list(itertools.islice(self._queues, 2 * self._max_running))
        while groups:
            sequence = self._queues[group := min(groups, key=self._group_sizes.__getitem__)][0]
            if len(self.running) >= self._max_running and not self._is_owed_a_place(group):
                return
            if sequence.is_awaited or self._awaits_prefix(sequence):
                groups.remove(group)
                continue
            while not self._admit(sequence):
                if not self._is_owed_a_place(group):
                    return
                self._preempt(self._victim())
            if group not in self._queues:
                groups.remove(group)

    def _is_owed_a_place(self, group: Hashable) -> bool:
        return max(self._group_sizes.values(), default=0) > self._group_sizes[group] + 1

    def _awaits_prefix(self, sequence: S) -> bool:
        """Whether a running prompt is about to compute the next page that this one needs."""
        return any(
            (page := other.computed // PAGE) < min(_shareable(sequence), len(other.tokens) // PAGE)
            and _left(other) > 1
            and _key(sequence, page) == _key(other, page)
            for other in self.running
        )

    def _admit(self, sequence: S) -> bool:
        """Starts it, if its prompt leaves every running sequence a page to grow into."""
        if len(self.running) >= self._max_running:
            return False
        pages = list[int]()
        for n in range(_shareable(sequence)):
            if (page := self.pool.share(_key(sequence, n))) is None:
                break
            pages.append(page)
        missing = pages_for(len(sequence.tokens)) - len(pages)
        if missing + len(self.running) > self.pool.available:
            self.pool.release(pages)
            return False
        sequence.computed = len(pages) * PAGE
        sequence.cached = sequence.computed if sequence.cached is None else sequence.cached
        sequence.pages = pages + [self.pool.allocate() for _ in range(missing)]
        self._dequeue(sequence)
        if sequence.group in self._queues:  # groups that have as many running take turns
            self._queues.move_to_end(sequence.group)
        self.running.append(sequence)
        self._group_sizes[sequence.group] += 1
        return True

    def _victim(self) -> S:
        return max(reversed(self.running), key=lambda each: self._group_sizes[each.group])

    def _preempt(self, sequence: S) -> None:
        self._stop(sequence)
        self._queues.setdefault(sequence.group, deque()).appendleft(sequence)
        self._queues.move_to_end(sequence.group, last=False)
        self.waiting += 1

    def _dequeue(self, sequence: S) -> None:
        queue = self._queues[sequence.group]
        queue.remove(sequence)
        self.waiting -= 1
        if not queue:
            del self._queues[sequence.group]

    def _stop(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._group_sizes -= {sequence.group: 1}
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0


def _in_turn(sequences: list[S], count: int) -> list[S]:
    """If not all fit in a step: one of each group first, and those that have waited longest."""
    if len(sequences) <= count:
        return sequences
    places: Counter[Hashable] = Counter()
    order = {}
    for sequence in sorted(sequences, key=lambda each: each.last_turn):
        order[sequence] = places[sequence.group]
        places[sequence.group] += 1
    return sorted(order, key=order.__getitem__)[:count]


def _share_rows(prompts: list[S], rows: int) -> dict[S, int]:
    """Gives a step's prefill rows to the groups that have the least left to do."""
    if not prompts:
        return {}
    backlog: Counter[Hashable] = Counter()
    for sequence in prompts:
        backlog[sequence.group] += _left(sequence)
    counts = dict.fromkeys(prompts, 0)
    counts[prompts[0]] = min(int(rows * OLDEST_PROMPT_SHARE), _left(prompts[0]))
    rows -= counts[prompts[0]]
    for sequence in sorted(prompts, key=lambda each: backlog[each.group]):
        more = min(rows, _left(sequence) - counts[sequence])
        counts[sequence], rows = counts[sequence] + more, rows - more
    return counts


def _left(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed


def _shareable(sequence: Sequence) -> int:
    """How many pages it could take from the prefix cache. Its last token must run, for logits."""
    return (len(sequence.tokens) - 1) // PAGE


def _key(sequence: Sequence, page: int) -> bytes:
    keys = sequence.keys
    for n in range(len(keys), page + 1):
        before = keys[-1] if keys else page_key(sequence.salt, ())
        keys.append(page_key(before, sequence.tokens[n * PAGE : (n + 1) * PAGE]))
    return keys[page]
