"""The scheduler, with a model that only checks what it finds in its cache."""

import random
from collections import deque
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.engine.acceptance import StepCost
from spmd.engine.kv_cache_manager import KVCacheManager
from spmd.engine.ngram import NgramProposer
from spmd.engine.scheduler import Scheduler
from spmd.engine.sequence import Sequence
from spmd.engine.step_budget import PrefillBudget
from spmd.kernels.backend import PAGE
from spmd.parallel.plan import STEP_ROWS
from spmd.planner.cache_size import PoolSize, pool_pages, window_pages

WINDOWS = st.sampled_from([(None,), (20,), (None, 33), (64, None), (1, 100, None), (32, 70)])


def make_scheduler(pages, max_running, stages=1, windows=(None,)):
    """Its pools have the sizes that loading gives them."""
    pools = [PoolSize(each, pool_pages(each, pages * PAGE, max_running)) for each in windows]
    return Scheduler(KVCacheManager(pools), max_running, stages)


class Cache:
    """A slot holds a hash of the whole prefix that wrote it."""

    def __init__(self, windows=(None,)):
        self.windows, self.slots, self.rows = windows, {}, 0

    def run(self, batch):
        """As in the kernels, all rows of a step are stored before any of them attends."""
        reads = []
        for tokens, start, tables in batch:
            prefixes = list(accumulate(tokens, lambda *pair: hash(pair), initial=0))[1:]
            for group, (window, table) in enumerate(zip(self.windows, tables, strict=True)):
                for at in range(max(start + 1 - window, 0) if window else 0, len(tokens)):
                    slot = group, table[at // PAGE], at % PAGE
                    reads.append((slot, prefixes[at]))
                    if at >= start:
                        self.slots[slot] = prefixes[at]
            self.rows += len(tokens) - start
        assert all(self.slots[slot] == prefix for slot, prefix in reads)


def finish(scheduler, *sequences, cache=None, new_tokens=1):
    """Runs them to their ends. Only a `cache` checks the pages."""
    ends = {each: len(each.tokens) + new_tokens for each in sequences}
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler:
        step = scheduler.schedule()
        if cache:
            cache.run([(s.sequence.tokens[: s.stop], s.start, s.page_tables) for s in step])
        for sequence in [each.sequence for each in step if each.is_last]:
            scheduler.extend(sequence, [0])
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
    return cache


@settings(max_examples=80)
@given(st.integers(0, 999), st.integers(8, 30), st.integers(1, 9), st.integers(1, 4), WINDOWS)
def test_all_finish_on_sound_pages_through_drafts_cancels_and_preemption(
    seed, size, max_running, stages, windows
):
    rng, cache, in_flight, ends = random.Random(seed), Cache(windows), deque(), {}
    # A windowed pool goes down to the least that one sequence needs.
    sizes = [window_pages(each) + rng.choice([0, 1, 4, 12]) if each else size for each in windows]
    manager = KVCacheManager(map(PoolSize, windows, sizes))
    scheduler = Scheduler(manager, max_running, stages, spare_tokens=5)
    for _ in range(12):
        prompt = [rng.randrange(2)] * rng.choice([1, 40, 64, 100, 200]) + [rng.randrange(9)]
        scheduler.add(sequence := Sequence(prompt, group=rng.randrange(1 + seed % 6)))
        ends[sequence] = rng.randint(len(prompt) + 1, 8 * PAGE)
    while ends:
        while len(in_flight) < stages and (step := scheduler.schedule()):
            assert sum(each.stop - each.start for each in step) <= STEP_ROWS
            batch, outputs = [], []
            for sequence, start, stop, tables, is_last in step:
                room = min(sequence.slots, ends[sequence] - 1) - stop
                draft = [rng.randrange(9) for _ in range(rng.randint(0, min(room, 5)) * is_last)]
                batch.append((sequence.tokens[:stop] + draft, start, tables))
                assert all(max(table) < n for table, n in zip(tables, sizes, strict=True))
                if is_last:
                    outputs.append((sequence, [*draft[: rng.randint(0, len(draft))], 9]))
            cache.run(batch)
            in_flight.append(outputs)
        assert in_flight and len(scheduler.running) <= max_running
        for sequence, tokens in in_flight.popleft():
            if sequence in ends:
                scheduler.extend(sequence, tokens)
        for sequence, end in list(ends.items()):
            if len(sequence.tokens) == end or rng.random() < 0.002:
                scheduler.remove(sequence)
                del ends[sequence]
    assert manager.usage == 0 and not scheduler


@pytest.mark.parametrize("windows", [(None, 1024), (1024,), (None, 128)], ids=str)
class TestPrefixReuseWithWindows:
    """The pools are those of a context of 32K, and every text is far longer than the window."""

    def test_a_long_prompt_runs_in_full_steps(self, windows):
        scheduler = make_scheduler(1024, 1, windows=windows)
        scheduler.add(Sequence([1] * 1024 * PAGE))
        steps = [scheduler.schedule() for _ in range(1024 * PAGE // STEP_ROWS)]
        assert {each.stop - each.start for (each,) in steps} == {STEP_ROWS}

    @pytest.mark.parametrize("chats", [1, 3])
    @pytest.mark.parametrize("keeps_answer", [True, False])
    def test_a_chats_next_turn_hits(self, windows, chats, keeps_answer):
        scheduler = make_scheduler(1024 * chats, chats, windows=windows)
        histories = [[] for _ in range(chats)]
        for turn in range(4):
            for user, history in enumerate(histories):
                prompt = history + [10 * user + turn + 1] * (2500 + 9 * turn)
                finish(scheduler, sequence := Sequence(list(prompt)), new_tokens=1500)
                assert sequence.cached == len(history) // PAGE * PAGE
                histories[user] = (sequence.tokens if keeps_answer else prompt)[:-20]

    @pytest.mark.parametrize(("length", "misses"), [(100, 1), (5000, 2)])
    def test_a_system_prompt_hits(self, windows, length, misses):
        """A long one has slid out by the time that a second request shows where it ends."""
        scheduler = make_scheduler(1024, 1, windows=windows)
        sequences = [Sequence([99] * length + [n] * 3000) for n in range(1, 6)]
        for sequence in sequences:
            finish(scheduler, sequence, new_tokens=1500)
        assert {each.cached for each in sequences[misses:]} == {length // PAGE * PAGE}

    def test_a_batch_computes_its_shared_prefix_once(self, windows):
        sequences = [Sequence([99] * 5000 + [n] * 2000) for n in range(1, 13)]
        finish(make_scheduler(1024, 4, windows=windows), *sequences, new_tokens=200)
        assert {each.cached for each in sequences[1:]} == {5000 // PAGE * PAGE}


def test_a_shared_prefix_is_computed_once():
    system = list(range(20 * PAGE))
    sequences = [Sequence([*system, n]) for n in range(8)]
    assert finish(make_scheduler(100, 8), *sequences, cache=Cache()).rows == len(system) + 8
    assert [each.cached for each in sequences] == [0, *[len(system)] * 7]


def test_the_same_page_after_another_prefix_is_not_shared():
    scheduler, body = make_scheduler(100, 1), [5] * 3 * PAGE
    finish(scheduler, Sequence([1, *body]), second := Sequence([2, *body]))
    assert second.cached == 0


def test_every_chat_that_fits_the_pool_stays_cached():
    scheduler, chats = make_scheduler(32 * 66, 32), [[user] * 2000 for user in range(32)]
    cache = finish(scheduler, *(Sequence(list(chat)) for chat in chats), cache=Cache())
    finish(scheduler, *(later := [Sequence([*chat, *range(40)]) for chat in chats]), cache=cache)
    assert {each.cached for each in later} == {2000 // PAGE * PAGE}


def test_pages_are_shared_only_under_one_salt():
    scheduler, sequences = (
        make_scheduler(100, 4),
        [Sequence([5] * 70, salt=s) for s in (b"a", b"b") * 2],
    )
    finish(scheduler, *sequences)
    assert [each.cached for each in sequences] == [0, 0, 64, 64]


@given(
    st.sampled_from([1, 2, 31, 128]),
    st.sampled_from([1, 40, 700, 4000]),
    st.booleans(),
    st.integers(0, 80),
    st.sampled_from([4096, 40_000]),
    WINDOWS,
)
def test_a_short_request_runs_at_once_beside_any_other(
    choices, length, alike, steps, tokens, windows
):
    scheduler = make_scheduler((tokens + 256) // PAGE, 32, windows=windows)
    for n in range(choices):
        scheduler.add(Sequence([0 if alike else n] * length, group="large"))

    def step():
        ended = [each.sequence for each in scheduler.schedule() if each.is_last]
        for sequence in ended:
            scheduler.extend(sequence, [id(sequence) % 1000])
        return ended

    for _ in range(steps):
        step()
    scheduler.add(short := Sequence([999] * 40))
    assert short in step()


@given(st.sampled_from([1, 3, 16, 32]), st.sampled_from([1, 2]))
def test_small_steps_are_shared_too(max_rows, stages):
    scheduler, short = make_scheduler(1000, 32, stages), Sequence([999] * -(-max_rows // 2))
    for _ in range(32):
        scheduler.add(Sequence([0], group="large"))
    for step in range(47):
        if step == 40:
            scheduler.add(short)
        for each in scheduler.schedule(max_rows):
            scheduler.extend(each.sequence, [0] * each.is_last)
    assert short.tokens.count(0) >= 3


def test_a_long_prompt_gets_on_among_endless_short_ones():
    scheduler, long = make_scheduler(1000, 32), Sequence([0] * 2000)
    scheduler.add(long)
    for step in range(1, 33):
        for n in range(3):
            scheduler.add(Sequence([step, n] * 50))
        for each in scheduler.schedule():
            if each.is_last and each.sequence is not long:
                scheduler.remove(each.sequence)
    assert long.has_step_in_flight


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
    scheduler = make_scheduler(100, 32, stages=4)
    for n in range(8):
        scheduler.add(Sequence([n]))
    for each in scheduler.schedule():
        scheduler.extend(each.sequence, [0])
    assert [len(scheduler.schedule()) for _ in range(5)] == [2, 2, 2, 2, 0]


def test_lookup_prefers_the_longest_ending_and_follows_a_loop():
    assert NgramProposer().propose([1, 2, 3, 7, 8, 9, 2, 3, 5, 1, 2, 3], 2) == ([7, 8], 3)
    assert NgramProposer().propose([1, 2, 1, 2], 5) == ([1, 2, 1, 2, 1], 2)
    assert NgramProposer().propose([1, 2, 3], 5) == ([], 0)


def test_the_cost_of_a_row_is_learnt_despite_hiccups():
    cost, rng = StepCost(), random.Random(0)
    for step in range(300):
        rows = rng.choice([1, 1, 1, 4, 8])
        cost.record(rows, (0.01 + 0.02 * rows) * (50 if step % 40 == 39 else 1))
    assert 0.018 < cost.per_row < 0.022 and 0.028 < cost.seconds(1) < 0.033
