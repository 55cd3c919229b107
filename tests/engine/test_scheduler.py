"""The scheduler, with a model that only checks what it finds in its cache."""

import random
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.engine.acceptance import StepCost
from spmd.engine.ngram import Lookup
from spmd.engine.scheduler import Scheduler, Sequence
from spmd.engine.step_budget import PrefillBudget
from spmd.kernels.backend import PAGE
from spmd.parallel.plan import STEP_ROWS


class Cache:
    """A slot holds a hash of the whole prefix that wrote it."""

    def __init__(self):
        self.slots, self.rows = {}, 0

    def run(self, tokens, start, pages):
        prefix = 0
        for at, token in enumerate(tokens):
            slot, prefix = (pages[at // PAGE], at % PAGE), hash((prefix, token))
            assert at >= start or self.slots[slot] == prefix
            self.slots[slot] = prefix
        self.rows += len(tokens) - start


def finish(scheduler, *sequences, cache=None):
    cache = cache or Cache()
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler:
        for sequence, start, stop, pages, is_last in scheduler.schedule():
            cache.run(sequence.tokens[:stop], start, pages)
            if is_last:
                scheduler.extend(sequence, [0])
                scheduler.remove(sequence)
    return cache


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(8, 30), st.integers(1, 9), st.integers(1, 4))
def test_all_finish_on_sound_pages_through_drafts_cancels_and_preemption(seed, size, most, stages):
    rng, cache, flights = random.Random(seed), Cache(), deque()
    scheduler, ends = Scheduler(size, most, stages, spare_tokens=5), {}
    for _ in range(12):
        prompt = [rng.randrange(2)] * rng.choice([1, 40, 64, 100]) + [rng.randrange(9)]
        scheduler.add(sequence := Sequence(prompt, group=rng.randrange(1 + seed % 6)))
        ends[sequence] = rng.randint(len(prompt) + 1, 8 * PAGE)
    while ends:
        while len(flights) < stages and (turns := scheduler.schedule()):
            assert sum(turn.stop - turn.start for turn in turns) <= STEP_ROWS
            flights.append([])
            for sequence, start, stop, pages, is_last in turns:
                room = min(len(pages) * PAGE, ends[sequence] - 1) - stop
                draft = [rng.randrange(9) for _ in range(rng.randint(0, min(room, 5)) * is_last)]
                cache.run(sequence.tokens[:stop] + draft, start, pages)
                if is_last:
                    flights[-1].append((sequence, [*draft[: rng.randint(0, len(draft))], 9]))
        assert flights and len(scheduler.running) <= most
        for sequence, tokens in flights.popleft():
            if sequence in ends:
                scheduler.extend(sequence, tokens)
        for sequence, end in list(ends.items()):
            if len(sequence.tokens) == end or rng.random() < 0.002:
                scheduler.remove(sequence)
                del ends[sequence]
    assert scheduler.pool.available == size and not scheduler


def test_a_shared_prefix_is_computed_once():
    system = list(range(20 * PAGE))
    sequences = [Sequence([*system, n]) for n in range(8)]
    assert finish(Scheduler(100, 8), *sequences).rows == len(system) + 8
    assert [each.cached for each in sequences] == [0, *[len(system)] * 7]


def test_the_same_page_after_another_prefix_is_not_shared():
    scheduler, body = Scheduler(100, 1), [5] * 3 * PAGE
    finish(scheduler, Sequence([1, *body]), second := Sequence([2, *body]))
    assert second.cached == 0


def test_every_chat_that_fits_the_pool_stays_cached():
    scheduler, chats = Scheduler(32 * 66, 32), [[user] * 2000 for user in range(32)]
    cache = finish(scheduler, *(Sequence(list(chat)) for chat in chats))
    finish(scheduler, *(later := [Sequence([*chat, *range(40)]) for chat in chats]), cache=cache)
    assert {each.cached for each in later} == {2000 // PAGE * PAGE}


def test_pages_are_shared_only_under_one_salt():
    scheduler, sequences = Scheduler(100, 4), [Sequence([5] * 70, salt=s) for s in (b"a", b"b") * 2]
    finish(scheduler, *sequences)
    assert [each.cached for each in sequences] == [0, 0, 64, 64]


@given(
    st.sampled_from([1, 2, 31, 128]),
    st.sampled_from([1, 40, 700, 4000]),
    st.booleans(),
    st.integers(0, 80),
    st.sampled_from([4096, 40_000]),
)
def test_a_short_request_runs_at_once_beside_any_other(choices, length, alike, steps, tokens):
    scheduler = Scheduler((tokens + 256) // PAGE, 32)
    for n in range(choices):
        scheduler.add(Sequence([0 if alike else n] * length, group="large"))

    def step():
        ended = [turn.sequence for turn in scheduler.schedule() if turn.is_last]
        for sequence in ended:
            scheduler.extend(sequence, [id(sequence) % 1000])
        return ended

    for _ in range(steps):
        step()
    scheduler.add(short := Sequence([999] * 40))
    assert short in step()


@given(st.sampled_from([1, 3, 16, 32]), st.sampled_from([1, 2]))
def test_small_steps_are_shared_too(max_rows, stages):
    scheduler, short = Scheduler(1000, 32, stages), Sequence([999] * -(-max_rows // 2))
    for _ in range(32):
        scheduler.add(Sequence([0], group="large"))
    for step in range(47):
        if step == 40:
            scheduler.add(short)
        for turn in scheduler.schedule(max_rows):
            scheduler.extend(turn.sequence, [0] * turn.is_last)
    assert short.tokens.count(0) >= 3


def test_a_long_prompt_gets_on_among_endless_short_ones():
    scheduler, long = Scheduler(1000, 32), Sequence([0] * 2000)
    scheduler.add(long)
    for step in range(1, 33):
        for n in range(3):
            scheduler.add(Sequence([step, n] * 50))
        for turn in scheduler.schedule():
            if turn.is_last and turn.sequence is not long:
                scheduler.remove(turn.sequence)
    assert long.is_awaited


def test_prefill_is_sized_to_keep_streams_flowing():
    def settled_step_seconds(fixed, per_row):
        budget = PrefillBudget()
        for _ in range(30):
            budget.record(0, fixed)
        budget.record(STEP_ROWS, fixed + STEP_ROWS * per_row)
        for _ in range(10):
            budget.record(budget.rows, seconds := fixed + budget.rows * per_row)
        return seconds, budget.rows

    assert 0.45 < settled_step_seconds(0.03, 0.008)[0] <= 0.5
    assert 0.9 < settled_step_seconds(0.35, 0.05)[0] <= 1.05  # a small board: 13 s for 256 rows
    assert settled_step_seconds(0.002, 0.0005)[1] == STEP_ROWS


def test_a_pipeline_gets_a_step_for_every_stage():
    scheduler = Scheduler(100, 32, stages=4)
    for n in range(8):
        scheduler.add(Sequence([n]))
    for turn in scheduler.schedule():
        scheduler.extend(turn.sequence, [0])
    assert [len(scheduler.schedule()) for _ in range(5)] == [2, 2, 2, 2, 0]


def test_lookup_prefers_the_longest_ending_and_follows_a_loop():
    assert Lookup().guess([1, 2, 3, 7, 8, 9, 2, 3, 5, 1, 2, 3], 2) == ([7, 8], 3)
    assert Lookup().guess([1, 2, 1, 2], 5) == ([1, 2, 1, 2, 1], 2)
    assert Lookup().guess([1, 2, 3], 5) == ([], 0)


def test_the_cost_of_a_row_is_learnt_despite_hiccups():
    cost, rng = StepCost(), random.Random(0)
    for step in range(300):
        rows = rng.choice([1, 1, 1, 4, 8])
        cost.record(rows, (0.01 + 0.02 * rows) * (50 if step % 40 == 39 else 1))
    assert 0.018 < cost.per_row < 0.022 and 0.028 < cost.seconds(1) < 0.033
