"""The cache group of recurrent layers: a slot of state for each sequence, and snapshots.

A state cannot be cut back to an earlier token. So a prefix can be used again only from a snapshot,
which is taken at the end of a page where a later request is likely to branch off.
"""

from collections.abc import Iterator

from spmd.engine.page_pool import PagePool
from spmd.engine.sequence import RecurrentState, Sequence
from spmd.kernels.backend import PAGE, StateSlots
from spmd.planner.cache_size import StatePoolSize

INTERVAL_PAGES = 64  # between the snapshots within a long prompt
# A template may end a prompt with a few tokens that later turns leave out, such as `<think>`.
GENERATION_PROMPT_TOKENS = 8


class RecurrentGroup:
    def __init__(self, size: StatePoolSize) -> None:
        self._free_slots = list(reversed(range(size.sequences)))  # those used before are on top
        self.snapshots, self._first_snapshot = PagePool(range(size.snapshots)), size.sequences
        self._turns: dict[int, RecurrentState] = {}  # whose prompt or answer a snapshot ends

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def hits(self, sequence: Sequence) -> Iterator[int]:
        """Yields each length, in pages, of a prefix that has a snapshot."""
        lengths = range(1, sequence.reusable_pages + 1)
        return (n for n in lengths if self._find(sequence, n) is not None)

    def admit(self, sequence: Sequence, hit: int) -> RecurrentState:
        state = RecurrentState(self._free_slots.pop(), hit * PAGE, self._find(sequence, hit))
        if state.source is not None:
            self.snapshots.share(state.source)
            self.snapshots.retain(sequence.page_hash(hit - 1))
            if hit < _prompt_pages(sequence):  # a second request from there shows that it is shared
                state.earlier_turn = self._turns.pop(state.source, None)
        if earlier := state.earlier_turn:
            # It parts from that turn just after the snapshot, which will do.
            sequence.branch_points.discard(hit + 1)
            if _has_earlier_reasoning(sequence):
                state.question_end = earlier.question_end or earlier.prompt_end
        return state

    def reserve_snapshots(self, sequence: Sequence, state: RecurrentState, length: int) -> None:
        """Takes slots for the snapshots on its way to `length`, as far as the pool allows."""
        for n in range(sequence.computed // PAGE + 1, length // PAGE + 1):
            # Nobody knows where an answer will end, so each page's snapshot replaces the last's.
            ends_answer = n > _prompt_pages(sequence) and n >= sequence.reusable_pages
            is_wanted = ends_answer or _is_kept(sequence, n) or n % INTERVAL_PAGES == 0
            if is_wanted and n not in state.reserved and self.snapshots.available:
                if state.answer_end and not self.snapshots.has_spare:
                    self.snapshots.evict(state.answer_end)
                state.reserved[n] = slot = self.snapshots.allocate()
                self._turns.pop(slot, None)

    def slots_for_segment(self, state: RecurrentState, start: int, stop: int) -> StateSlots:
        """`stop` is where the segment's draft tokens begin. The segment must then be run."""
        first, accepted, state.length = self._first_snapshot, start - state.length, stop
        source = None if state.source is None else first + state.source
        snapshots = tuple((n * PAGE, first + slot) for n, slot in state.reserved.items())
        return StateSlots(state.slot, source, accepted, snapshots)

    def commit(self, sequence: Sequence, state: RecurrentState) -> None:
        """Enters the snapshots that the sequence has just passed in the prefix cache."""
        self._release_source(state)
        for n in sorted(n for n in state.reserved if n * PAGE <= sequence.computed):
            slot, page_hash = state.reserved.pop(n), sequence.page_hash(n - 1)
            self.snapshots.publish(slot, page_hash)
            if _is_kept(sequence, n) or n > _prompt_pages(sequence):
                self.snapshots.retain(page_hash)
            if n >= _prompt_pages(sequence) and n not in sequence.branch_points:
                self._end_turn_at(sequence, state, n)
                self._turns[slot] = state
            self.snapshots.release(slot)

    def _end_turn_at(self, sequence: Sequence, state: RecurrentState, pages: int) -> None:
        """Makes room for a chat's newest snapshot, at the cost of that chat's older ones."""
        if pages == _prompt_pages(sequence):
            state.prompt_end = sequence.page_hash(pages - 1)
        else:
            if state.answer_end and state.answer_end != sequence.page_hash(pages - 1):
                self.snapshots.evict(state.answer_end)
            state.answer_end = sequence.page_hash(pages - 1)
        if earlier := state.earlier_turn:
            state.earlier_turn = None
            ends = earlier.question_end, earlier.prompt_end, earlier.answer_end
            for page_hash in filter(None, ends):
                if (slot := self.snapshots.find(page_hash)) is None:
                    continue
                if page_hash == state.question_end:
                    self.snapshots.retain(page_hash)
                    self._turns[slot] = state
                elif page_hash in sequence.hashes:  # it still serves if the last message is edited
                    self.snapshots.demote(page_hash)
                else:
                    self.snapshots.evict(page_hash)
        for n in sequence.branch_points:  # shared prefixes stay fresh while their sequences run
            if (slot := self._find(sequence, n)) is not None and self.snapshots.is_retained(slot):
                self.snapshots.retain(sequence.page_hash(n - 1))

    def free(self, state: RecurrentState) -> None:
        self._release_source(state)
        for slot in state.reserved.values():
            self.snapshots.release(slot)
        self._free_slots.append(state.slot)

    def _find(self, sequence: Sequence, pages: int) -> int | None:
        return self.snapshots.find(sequence.page_hash(pages - 1)) if pages else None

    def _release_source(self, state: RecurrentState) -> None:
        if state.source is not None:
            self.snapshots.release(state.source)
            state.source = None


def _prompt_pages(sequence: Sequence) -> int:
    return max(sequence.prompt_length - GENERATION_PROMPT_TOKENS, 0) // PAGE


def _has_earlier_reasoning(sequence: Sequence) -> bool:
    """A template keeps reasoning between tool calls, and drops it all at the user's next turn."""
    start = sequence.reasoning_start
    return start is not None and start < sequence.prompt_length - GENERATION_PROMPT_TOKENS


def _is_kept(sequence: Sequence, pages: int) -> bool:
    """The last interval of a prompt serves another question about the same long text."""
    end = _prompt_pages(sequence)
    return pages in sequence.branch_points or pages in (end, end - end % INTERVAL_PAGES)
