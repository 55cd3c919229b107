"""Prompt logprobs: their values, and what they cost."""

import json

import numpy as np
import pytest

import spmd
from spmd.config import SamplingSettings
from spmd.engine.request import RequestOptions
from spmd.executor.sequence import CachedSequence
from spmd.kernels.backend import PAGE
from spmd.sampling.logits_requests import AllLogits
from support import jobs

TOKENS = np.random.default_rng(0).integers(3, 250, 1100).tolist()
SCORE = {"prompt_logprobs": 1, "max_tokens": 0}


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("llama3", 2, {"plan": "tensor"}),
        ("qwen3.5", 2, {"plan": "pipeline"}),
        jobs.thorough("qwen2-window", 3, {"stages": 2, "plan": "pipeline"}),
        jobs.thorough("qwen3.5-moe", 2, {"plan": "tensor", "device": "opencl"}),
    ],
    ids=str,
)
def test_they_are_the_log_softmax_of_whole_rows(model_file, name, ranks, options):
    # The prompts part within a page, and at a page's first token. One has no token to score.
    first = TOKENS[: 3 * PAGE + 14]
    prompts = [first, [*first[:-5], 7, 8], [*first[: 2 * PAGE], 9], TOKENS[-50:], [5]]
    script, model = jobs.HERE / "check_prompt_logprobs.py", model_file(name)
    job = jobs.run(jobs.python(script, model, *map(json.dumps, (prompts, options)), ranks=ranks))
    with spmd.LLM(model, context=256, device="cpu") as llm:
        for prompt, (unscored, *found) in zip(prompts, json.loads(job.stdout), strict=True):
            assert unscored is None and [each["id"] for each in found] == prompt[1:]
            sequence = CachedSequence(llm._runner)
            for before, entry in zip(prompt, found, strict=False):
                row = np.frombuffer(sequence.extend([before], [AllLogits()])[0], np.float32)
                row = row[: llm._engine.prompts.tokenizer.size].astype(float)
                row -= np.logaddexp.reduce(row)
                for each in (entry, *entry["top"]):
                    assert each["logprob"] == pytest.approx(row[each["id"]], abs=0.01)
                top = [each["logprob"] for each in entry["top"]]
                assert top == pytest.approx(np.sort(row)[:-3:-1], abs=0.01)


def record_rows(llm, monkeypatch):
    rows, submit = [], llm._runner.submit

    def recording(step):
        rows.extend(len(segment.tokens) for segment in step.batch)
        submit(step)

    monkeypatch.setattr(llm._runner, "submit", recording)
    return rows


@pytest.mark.parametrize("name", ["llama3", "qwen3.5", "qwen2-window"])
def test_four_choices_cost_little_more_than_one(model_file, monkeypatch, name):
    with spmd.LLM(model_file(name), context=512, cache_tokens=2048, device="cpu") as llm:
        rows = record_rows(llm, monkeypatch)
        llm.generate([TOKENS[:470] + [n] * 4 for n in range(4)], **SCORE)
        assert 474 < sum(rows) < 1.3 * 474
        rows.clear()
        for n in range(4):
            llm.generate(TOKENS[-470:] + [n] * 4, **SCORE)
        assert 474 < sum(rows) < 1.3 * 474


def test_only_the_last_tokens_can_be_scored(model_file):
    with spmd.LLM(model_file("llama3"), device="cpu") as llm:
        prompt, engine = TOKENS[:100], llm._engine
        llm.generate(prompt, max_tokens=1)
        request = engine.add(prompt, SamplingSettings(**SCORE), RequestOptions(first_scored=64))
        while engine.is_busy:
            engine.step()
        whole = llm.generate(prompt, **SCORE).prompt_logprobs
    assert request.completion.prompt_logprobs == [None] * 64 + whole[64:]
