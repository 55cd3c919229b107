"""Continuous batching: which tokens of which sequences go into the next step.

Sequences that are decoding come first, and prompts fill the rest of the step. The sequences of one
client's request form a group, and groups share the batch equally. When pages run out, the newest
sequence of the largest group is preempted and computed again later, so the oldest always advances.
"""

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from typing import NamedTuple

from spmd.engine.kv_cache_manager import KVCacheManager
from spmd.engine.sequence import Sequence, Window
from spmd.kernels.backend import PAGE, StateSlots
from spmd.parallel.plan import STEP_ROWS, chunk_rows, output_rows

OLDEST_PROMPT_SHARE = 0.25  # of a step's prefill rows, so that short prompts cannot starve it


class ScheduledSequence[S: Sequence](NamedTuple):
    """A sequence's part in a step."""

    sequence: S
    start: int
    stop: int  # where its draft tokens begin
    page_tables: list[list[int]]
    is_last: bool  # whether it reaches the sequence's end, and so gives a token
    state: StateSlots | None

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Scheduler[S: Sequence]:
    def __init__(
        self, cache: KVCacheManager, max_running: int, stages: int = 1, spare_tokens: int = 0
    ) -> None:
        """A decoding sequence gets room for `spare_tokens` of draft, if pages are free."""
        self.cache = cache
        self.running: list[S] = []  # the oldest first
        self.waiting, self._clock = 0, itertools.count(1)
        self._queues: OrderedDict[Hashable, deque[S]] = OrderedDict()  # by group
        self._group_sizes: Counter[Hashable] = Counter()  # counting running sequences only
        self._max_running, self._stages, self._spare = max_running, stages, spare_tokens

    def __len__(self) -> int:
        return self.waiting + len(self.running)

    def add(self, sequence: S) -> None:
        """Queues a sequence, which must never grow longer than the cache was sized for."""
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
        """Returns the next step. In a pipeline it leaves work over, so that every stage has one."""
        decoding = [each for each in self.running if each.uncomputed <= 1]
        for sequence in list(self.running):
            if sequence.uncomputed:
                self._make_room(sequence)
        self._admit_all()
        decoding = [each for each in decoding if each.is_running and each.uncomputed <= 1]
        prompts = [each for each in self.running if each.uncomputed and each not in decoding]
        prompt_rows = sum(each.uncomputed for each in prompts)
        kept_for_prompts = min(prompt_rows, max_prefill, -(-max_rows // 2))
        max_decodes = min(-(-len(decoding) // self._stages), max_rows - kept_for_prompts)
        ready = self._round_robin([each for each in decoding if each.uncomputed], max_decodes)
        longest = max((len(each.tokens) for each in prompts), default=0)
        rows = min(chunk_rows(longest, self._stages), max_rows - len(ready), max_prefill)
        counts = dict.fromkeys(ready, 1)
        shares = {each: count for each, count in _share_rows(prompts, rows).items() if count}
        # A step has room for few rows of logits, and each sequence in it is sure of one.
        spare_outputs = output_rows(self._max_running) - len(ready) - len(shares)
        for prompt, count in shares.items():
            stop = prompt.computed + count
            if scored := prompt.scored_rows(prompt.computed, stop):
                stop = min(stop, scored.start + 1 + spare_outputs)
                spare_outputs -= stop - scored.start - 1
            # A windowed cache group may have pages for only some of these rows.
            stop = self.cache.allocate_slots(prompt, stop)
            counts[prompt] = stop - prompt.computed
        return [self._take(sequence, count) for sequence, count in counts.items() if count]

    def reserve_drafts(self, sequence: S) -> None:
        """Takes pages for one more window of drafts, as far as they are free."""
        length = len(sequence.tokens) + sequence.draft.sent + self._spare
        self.cache.allocate_slots(sequence, length, keep_free=len(self.running) - 1)

    def schedule_ahead(self, sequence: S, count: int) -> ScheduledSequence[S]:
        """Puts its next `count` draft tokens in a window behind those that it has in flight.

        Every stage runs steps in order, so later ones overwrite what a spoiled window has cached.
        That does not hold for a recurrent state, which must keep to one window.
        """
        start = len(sequence.tokens) + sequence.draft.sent
        sequence.windows.append(Window(rows=0, is_ahead=True))
        sequence.send_drafts(count)
        return ScheduledSequence(sequence, start, start, sequence.page_tables(), True, None)

    def extend(self, sequence: S, tokens: list[int]) -> None:
        """Appends its oldest window's output, and drops the later windows if that spoils them.

        Tokens that were drafted are computed: all but the last, which the next window may have.
        """
        window, *later = sequence.windows
        holds = bool(later) and tokens == sequence.draft.tokens[: window.rows]
        sequence.tokens += tokens
        if holds:
            sequence.draft, sequence.windows = sequence.draft.after(len(tokens)), later
        else:
            sequence.drop_windows()
        if sequence.is_running:  # it may have been preempted meanwhile
            self.cache.advance(sequence, len(tokens) - 1 + holds)

    def _take(self, sequence: S, count: int) -> ScheduledSequence[S]:
        start, tables = sequence.computed, sequence.page_tables()
        state = self.cache.state_slots(sequence, start + count)
        self.cache.advance(sequence, count)
        sequence.last_scheduled = next(self._clock)
        if not sequence.uncomputed:
            sequence.windows.append(Window())
        return ScheduledSequence(
            sequence, start, start + count, tables, sequence.has_step_in_flight, state
        )

    def _round_robin(self, sequences: list[S], count: int) -> list[S]:
        """Returns `count` of them: one of each group, the least recently served first, and so on.

        Within a group, the sequence that has waited longest comes first.
        """
        if len(sequences) <= count:
            return sequences
        by_age = sorted(self.running, key=lambda each: each.last_scheduled)
        last_served = {each.group: each.last_scheduled for each in by_age}
        rounds: Counter[Hashable] = Counter()
        order = {}
        for sequence in sorted(sequences, key=lambda each: each.last_scheduled):
            order[sequence] = rounds[sequence.group], last_served[sequence.group]
            rounds[sequence.group] += 1
        return sorted(order, key=order.__getitem__)[:count]

    def _make_room(self, sequence: S) -> None:
        """Finds pages for its next token, by preempting other sequences or else this one."""
        length = sequence.computed + 1
        while sequence.is_running and self.cache.allocate_slots(sequence, length) < length:
            self._preempt(self._victim())
        if self._spare and sequence.is_running and sequence.uncomputed == 1:
            self.reserve_drafts(sequence)

    def _admit_all(self) -> None:
        """Starts waiting sequences, always from the group that has the fewest running."""
        # At most `_max_running` groups are running, so this includes a full batch of others.
        groups = list(itertools.islice(self._queues, 2 * self._max_running))
        while groups:
            sequence = self._queues[group := min(groups, key=self._group_sizes.__getitem__)][0]
            if len(self.running) >= self._max_running and not self._is_owed_a_place(group):
                return
            if sequence.prompt_logprobs:
                sequence.prompt_logprobs.take_cached()
            if sequence.has_step_in_flight or self._awaits_prefix(sequence):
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
        for other in self.running:
            own, theirs = sequence.prompt_logprobs, other.prompt_logprobs
            if own and theirs and own.awaits(theirs):
                other.branch_points.add(own.common_pages(theirs))
                return True
            page = other.computed // PAGE
            if (
                other.uncomputed > 1
                and page < min(sequence.reusable_pages, len(other.tokens) // PAGE)
                and sequence.page_hash(page) == other.page_hash(page)
            ):
                self.cache.retain_common_prefix(other, sequence)
                return True
        return False

    def _admit(self, sequence: S) -> bool:
        """Starts it, if its prompt leaves every running sequence a page to grow into."""
        running = len(self.running)
        if running >= self._max_running or not self.cache.admit(sequence, keep_free=running):
            return False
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
        self.cache.free(sequence)


def _share_rows[S: Sequence](prompts: list[S], rows: int) -> dict[S, int]:
    """Gives a step's prefill rows to the groups that have the least left to do."""
    if not prompts:
        return {}
    backlog: Counter[Hashable] = Counter()
    for sequence in prompts:
        backlog[sequence.group] += sequence.uncomputed
    counts = dict.fromkeys(prompts, 0)
    counts[prompts[0]] = min(int(rows * OLDEST_PROMPT_SHARE), prompts[0].uncomputed)
    rows -= counts[prompts[0]]
    for sequence in sorted(prompts, key=lambda each: backlog[each.group]):
        more = min(rows, sequence.uncomputed - counts[sequence])
        counts[sequence], rows = counts[sequence] + more, rows - more
    return counts
