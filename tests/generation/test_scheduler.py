"""The scheduler, with a model that only checks what it finds in its cache."""

import random
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.generation.lookup import Lookup
from spmd.generation.odds import StepCost
from spmd.generation.pages import LEAST_KEPT
from spmd.generation.scheduler import Scheduler, Sequence
from spmd.kernels.backend import PAGE
from spmd.planning.plan import STEP_ROWS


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
        scheduler.add(sequence := Sequence(prompt))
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


def test_old_prefixes_do_not_spread_over_a_large_pool():
    cache = finish(Scheduler(10_000, 4), *(Sequence([n] * 70) for n in range(600)))
    assert len({page for page, _ in cache.slots}) < LEAST_KEPT + 20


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
