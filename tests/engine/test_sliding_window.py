"""Real models with a window of 20 tokens, on texts of up to 500."""

import itertools

import numpy as np
import pytest

import spmd
from spmd.engine import speculation
from spmd.executor.sequence import CachedSequence
from spmd.kernels.cpu.workspace import SequenceMemory
from spmd.parallel.config import ParallelConfig
from spmd.planner.cache_size import PoolSize
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.sampling.logits_requests import NllRequest
from spmd.topology.cluster_file import Machines, build_cluster
from support import tiny
from support.drafts import record_acceptance

MODELS = pytest.mark.parametrize("name", ["mistral", "qwen2-window"])
TEXT = "".join(np.random.default_rng(0).choice(list("abcdef "), 500))
PROMPTS = [TEXT[:250] + TEXT[250 + n : 260 + 3 * n] for n in (1, 10, 20, 75)]
OPTIONS = {"device": "cpu", "cache_tokens": 512}


def generate(llm, prompts):
    sampling = {"temperature": 0.3, "seed": 1, "logprobs": 2, "ignore_eos": True}
    return llm.generate(prompts, raw=True, max_tokens=90, **sampling)


@MODELS
def test_freeing_pages_changes_no_token_or_logprob(model_file, monkeypatch, name):
    def check(completions):
        for found, wanted in zip(completions, expected, strict=True):
            assert (found.token_ids, found.logprobs) == (wanted.token_ids, wanted.logprobs)
        return completions

    model, expected = model_file(name), []
    with spmd.LLM(model, draft="none", **OPTIONS) as llm:
        # The reference keeps every page, and starts each prompt with an empty cache.
        llm._runner.pools = [PoolSize(None, pool.pages) for pool in llm._runner.pools]
        for prompt in PROMPTS:
            llm._engine._reset()
            expected += generate(llm, [prompt])

    with spmd.LLM(model, draft="none", batch=1, **OPTIONS) as llm:
        assert min(pool.pages for pool in llm._runner.pools) < 16
        assert [each.cached_tokens for each in check(generate(llm, PROMPTS))] == [0, 224, 224, 224]

    with spmd.LLM(model, draft="none", **OPTIONS) as llm:
        check(generate(llm, PROMPTS))
        scheduler, steps = llm._engine._scheduler, itertools.count(1)
        schedule = scheduler.schedule

        def schedule_after_preempting(*limits):
            if next(steps) % 25 == 0 and scheduler.running:
                scheduler._preempt(scheduler.running[0])
            return schedule(*limits)

        scheduler.schedule = schedule_after_preempting
        check(generate(llm, PROMPTS))

    monkeypatch.setattr(speculation, "MARGIN", 0)
    monkeypatch.setattr(speculation, "RETRY_STEPS", -1)
    other_groups = model_file("qwen2-window" if name == "mistral" else "mistral")
    for draft in ("ngram", other_groups):
        with spmd.LLM(model, draft=str(draft), **OPTIONS) as llm:
            check(generate(llm, PROMPTS))


@MODELS
def test_a_model_that_drafts_for_itself_is_always_right(model_file, monkeypatch, name):
    """A draft model that read a wrong page would change no text, so its tokens are checked."""
    checked = record_acceptance(monkeypatch)
    with spmd.LLM(model_file(name), draft=str(model_file(name)), batch=2, **OPTIONS) as llm:
        generate(llm, PROMPTS)
    assert len(checked) > 100 and all(checked)


@MODELS
def test_scoring_wraps_around_a_windowed_pool(model_file, name):
    tokens = list(TEXT.encode())

    def losses(batch):
        with spmd.LLM(model_file(name), draft="none", batch=batch, **OPTIONS) as llm:
            sequence = CachedSequence(llm._runner)
            found = [
                sequence.extend(tokens[n : n + 10], [NllRequest(1)]) for n in range(0, 500, 10)
            ]
            return found, min(pool.pages for pool in llm._runner.pools)

    (wrapped, small), (unwrapped, large) = losses(1), losses(8)
    assert wrapped == unwrapped and small < large == 16


def test_cache_tokens_beyond_the_running_sequences_keep_more_prefixes(model_file):
    prompts = [f"{n}{TEXT[:400]}" for n in range(12)]
    with spmd.LLM(model_file("mistral"), batch=1, context=512, cache_tokens=8192) as llm:
        rounds = [llm.generate(prompts, raw=True, max_tokens=2) for _ in range(2)]
    assert [each.cached_tokens for each in rounds[1]] == [384] * 12


def test_a_window_of_1024_at_32k_takes_under_a_tenth_and_the_planner_knows(model_file, monkeypatch):
    longer = {"sliding_window": 1024, "max_position_embeddings": 32768}
    monkeypatch.setitem(tiny.CONFIGS, "window-1024", tiny.CONFIGS["qwen2-window"] | longer)
    allocated, allocate = {}, SequenceMemory.allocate

    def record(program, capacity):
        memory = allocate(program, capacity)
        allocated.update({cache.window: own.pages.nbytes for cache, own in memory.caches.items()})
        return memory

    monkeypatch.setattr(SequenceMemory, "allocate", record)
    for batch in (32, 4, 1):
        with spmd.LLM(model_file("window-1024"), device="cpu", context=32768, batch=batch) as llm:
            header, workload = llm._runner.manifest.header, Workload(32768, sequences=batch)
        planner = Planner(header, build_cluster([Machines()]), ParallelConfig(), workload)
        assert planner.choose().forecast.kv_bytes(32768)[0] == sum(allocated.values())
        assert allocated[1024] <= allocated[None]
    assert allocated[1024] < allocated[None] / 10
