"""The scheduler, with a model that only checks what it finds in its cache."""

import random
from collections import Counter, deque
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
from spmd.planner.cache_size import PoolSize, StatePoolSize, pool_pages, window_pages
from spmd.planner.workload import Workload

WINDOWS = st.sampled_from([(None,), (20,), (None, 33), (64, None), (1, 100, None), (32, 70)])


def make_scheduler(pages, max_running, stages=1, windows=(None,), is_recurrent=False):
    """Its pools have the sizes that loading gives them."""
    pools = [PoolSize(each, pool_pages(each, pages * PAGE, max_running)) for each in windows]
    states = Workload(sequences=max_running).state_pool(pages * PAGE, pages * PAGE)
    return Scheduler(KVCacheManager(pools, states if is_recurrent else None), max_running, stages)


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


class States:
    """A slot holds the tokens that its state has seen, and then its draft tokens."""

    def __init__(self, size):
        self.size, self.slots = size, {}

    def run(self, batch):
        """As in the kernels, a step's segments run in no particular order."""
        written = []
        for tokens, start, drafts, slots in batch:
            seen, drafted = self.slots[slots.first_read] if start else ([], [])
            assert slots.accepted <= len(drafted)
            assert seen + drafted[: slots.accepted] == tokens[:start]
            cut = len(tokens) - drafts
            written.append((slots.slot, (tokens[:cut], tokens[cut:])))
            written += [
                (n, (tokens[:at], [])) for at, n in slots.snapshots if start < at <= len(tokens)
            ]
        assert len(dict(written)) == len(written) and max(dict(written)) < sum(self.size)
        assert not dict(written).keys() & {slots.source for *_, slots in batch}
        self.slots.update(written)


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


@settings(max_examples=120)
@given(
    st.integers(0, 999),
    st.integers(8, 30),
    st.integers(1, 9),
    st.integers(1, 4),
    WINDOWS,
    st.sampled_from([None, 1, 3, 20]),
    st.sampled_from([1, 1, 2, 4]),
)
def test_all_finish_on_sound_pages_through_drafts_cancels_and_preemption(
    seed, size, max_running, stages, windows, snapshots, period
):
    states = snapshots and States(StatePoolSize(max_running, snapshots))
    rng, cache, in_flight, ends = random.Random(seed), Cache(windows), deque(), {}
    # A windowed pool goes down to the least that one sequence needs.
    sizes = [window_pages(each) + rng.choice([0, 1, 4, 12]) if each else size for each in windows]
    periods = [1 if each else period for each in windows]
    manager = KVCacheManager(map(PoolSize, windows, sizes, periods), states and states.size)
    scheduler = Scheduler(manager, max_running, stages, spare_tokens=5)
    for _ in range(12):
        prompt = [rng.randrange(2)] * rng.choice([1, 40, 64, 100, 200]) + [rng.randrange(9)]
        scheduler.add(sequence := Sequence(prompt, group=rng.randrange(1 + seed % 6)))
        ends[sequence] = rng.randint(len(prompt) + 1, 8 * PAGE)
    while ends:
        while len(in_flight) < stages and (step := scheduler.schedule()):
            assert sum(each.stop - each.start for each in step) <= STEP_ROWS
            batch, scans, outputs = [], [], []
            for sequence, start, stop, tables, is_last, slots in step:
                room = min(sequence.slots, ends[sequence] - 1) - stop
                draft = [rng.randrange(9) for _ in range(rng.randint(0, min(room, 5)) * is_last)]
                batch.append((sequence.tokens[:stop] + draft, start, tables))
                scans.append((batch[-1][0], start, len(draft), slots))
                assert all(max(table) < n for table, n in zip(tables, sizes, strict=True))
                for table, turns in zip(tables, periods, strict=True):
                    assert all((page - n) % turns == 0 for n, page in enumerate(table))
                if is_last:
                    outputs.append((sequence, [*draft[: rng.randint(0, len(draft))], 9]))
            cache.run(batch)
            if states:
                states.run(scans)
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
    assert not states or manager.recurrent.snapshots.available == snapshots


def next_token(tokens):
    """A model whose answer depends on all of its context."""
    return hash(tuple(tokens)) % 9


def send_drafts(sequence, end, rng):
    """Drafts up to five more tokens, mostly right ones. Returns how many."""
    draft = sequence.draft
    count = rng.randint(0, min(min(sequence.slots, end - 1) - len(sequence.tokens) - draft.sent, 5))
    for _ in range(count):
        draft.append(next_token(sequence.tokens + draft.tokens) + (rng.random() < 0.1), 0)
    return count


@pytest.mark.parametrize("windows", [(None,), (20,), (None, 33), (32, 70)], ids=str)
def test_windows_in_flight_give_the_plain_text_on_sound_pages(windows):
    """Later requests continue earlier answers, and so read the pages that drafts have filled."""
    seen = Counter()
    for seed in range(20):
        rng, cache, in_flight, ends = random.Random(seed), Cache(windows), deque(), {}
        sizes = [window_pages(each) + rng.choice([0, 4]) if each else 6 for each in windows]
        manager, stages = KVCacheManager(map(PoolSize, windows, sizes)), rng.randint(2, 6)
        scheduler, texts = Scheduler(manager, 3, stages, spare_tokens=5), [[1] * 30]
        while ends or len(texts) < 7:
            if len(texts) < 7 and (not ends or rng.random() < 0.05):
                scheduler.add(sequence := Sequence(rng.choice(texts)[: rng.randint(20, 99)]))
                ends[sequence] = len(sequence.tokens) + rng.randint(1, 80)
                texts.append(sequence.tokens)
            while len(in_flight) < stages:
                if step := scheduler.schedule():
                    for sequence in [each.sequence for each in step if each.is_last]:
                        sequence.send_drafts(send_drafts(sequence, ends[sequence], rng))
                else:
                    if not (waiting := [each for each in scheduler.running if each.windows]):
                        break
                    scheduler.reserve_drafts(sequence := rng.choice(waiting))
                    if not (count := send_drafts(sequence, ends[sequence], rng)):
                        break
                    step = [scheduler.schedule_ahead(sequence, count)]
                rows = [s.sequence.tokens[: s.stop] + s.sequence.draft.tokens for s in step]
                pairs = list(zip(step, rows, strict=True))
                cache.run([(tokens, s.start, s.page_tables) for s, tokens in pairs])
                in_flight.append(
                    [
                        (s.sequence, s.sequence.windows[-1], tokens)
                        for s, tokens in pairs
                        if s.is_last
                    ]
                )
            if scheduler.running and rng.random() < 0.02:
                scheduler._preempt(rng.choice(scheduler.running))
            for sequence, window, tokens in in_flight.popleft():
                if sequence not in ends or window not in sequence.windows:
                    seen["dropped"] += 1
                    continue
                first = len(tokens) + 1 - window.rows
                assert window is sequence.windows[0] and tokens[:first] == sequence.tokens
                output = [next_token(tokens[:first])]
                while len(output) < window.rows and output[-1] == tokens[first + len(output) - 1]:
                    output.append(next_token(tokens[: first + len(output)]))
                seen.update(ahead=window.is_ahead, preempted=not sequence.is_running)
                scheduler.extend(sequence, output)
            for sequence, end in list(ends.items()):
                if len(sequence.tokens) == end or rng.random() < 0.005:
                    scheduler.remove(sequence)
                    seen["cached"] += bool(sequence.cached)
                    del ends[sequence]
        assert manager.usage == 0 and not scheduler
    assert all(seen[each] for each in ("ahead", "dropped", "preempted", "cached")), seen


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


class TestPrefixReuseWithSnapshots:
    """The pools are those that a job gets by default."""

    @pytest.mark.parametrize("chats", [1, 3, 32])
    @pytest.mark.parametrize("keeps_answer", [True, False])
    def test_a_chats_next_turn_hits(self, chats, keeps_answer):
        """A template that drops the reasoning also drops the two tokens that opened it."""
        scheduler = make_scheduler(128 * chats, chats, is_recurrent=True)
        histories = [[] for _ in range(chats)]
        for turn in range(5):
            prompts = [own + [n + 1] * (61 + n + 23 * turn) for n, own in enumerate(histories)]
            finish(scheduler, *(turns := [Sequence(list(p)) for p in prompts]), new_tokens=200)
            for sequence, history in zip(turns, histories, strict=True):
                assert len(history) - sequence.cached < PAGE + 8
            kept = zip(turns, prompts, strict=True)
            histories = [
                each.tokens if keeps_answer else [*prompt[:-2], 99] for each, prompt in kept
            ]

    def test_the_last_message_can_be_edited(self):
        scheduler, history = make_scheduler(1024, 1, is_recurrent=True), []
        for turn in range(1, 9):
            earlier, history = history, [*history, *[turn] * 100]
            finish(scheduler, Sequence([*history, 98, 99]), new_tokens=200)
        finish(scheduler, edited := Sequence([*earlier, *[50] * 100]))
        assert len(earlier) - edited.cached < PAGE + 8

    def test_an_answer_written_again_computes_only_the_prompts_end(self):
        scheduler = make_scheduler(16, 1, is_recurrent=True)
        for sequence in (sequences := [Sequence([7] * 110) for _ in range(3)]):
            finish(scheduler, sequence, new_tokens=350)
        assert [each.cached for each in sequences] == [0, 96, 96]

    def test_questions_about_a_long_text_start_near_its_end(self):
        scheduler = make_scheduler(1024, 1, is_recurrent=True)
        for sequence in (sequences := [Sequence([99] * 30_000 + [n] * 90) for n in range(1, 5)]):
            finish(scheduler, sequence, new_tokens=100)
        assert [each.cached for each in sequences] == [0, 28_672, 29_984, 29_984]

    def test_a_batch_computes_its_shared_prefix_once(self):
        sequences = [Sequence([99] * 1000 + [n] * 200) for n in range(1, 41)]
        finish(make_scheduler(64 * 8, 8, is_recurrent=True), *sequences, new_tokens=200)
        assert {each.cached for each in sequences[1:]} == {1000 // PAGE * PAGE}

    def test_a_preempted_sequence_goes_on_from_its_last_page(self):
        scheduler = make_scheduler(16, 1, is_recurrent=True)
        scheduler.add(sequence := Sequence([7] * 50))
        while len(sequence.tokens) < 300:
            scheduler.schedule()
            scheduler.extend(sequence, [0])
        scheduler._preempt(sequence)
        assert [each.start for each in scheduler.schedule()] == [288]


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
