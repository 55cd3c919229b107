"""Run on every rank: a request has the same tokens, however it comes to be computed."""

import json
import sys

import spmd
from spmd.engine import speculation

speculation.MARGIN, speculation.RETRY_STEPS = 0.5, -1  # draft also where it does not pay

model, draft, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
SHARED = "Repeat this list: " + ", ".join(map(str, range(12)))
PROMPTS = [f"{SHARED}. {tail}" for tail in ("Go.", "Then add one.", "Backwards!", "Twice " * 9)]
SAMPLERS = [
    {"temperature": 0},
    {"temperature": 0.5, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.05, "logprobs": 2},
    {"temperature": 0, "logit_bias": {10: 60, 20: 60}, "logprobs": 1},  # n-grams are often right
]


def outcomes(llm, prompts):
    return {
        (str(each.prompt_token_ids), n): each
        for n, sampler in enumerate(SAMPLERS)
        for each in llm.generate(prompts, max_tokens=50, ignore_eos=True, **sampler)
    }


def check(found, what):
    for key, completion in found.items():
        assert completion.token_ids == alone[key].token_ids, what
        assert completion.logprobs == alone[key].logprobs, what
    return found.values()


alone = {}
with spmd.LLM(model, draft="none", context=192, **options) as llm:
    for prompt in PROMPTS:
        alone |= outcomes(llm, [prompt])
    assert not next(iter(alone.values())).cached_tokens
    for _ in llm.stream(PROMPTS[0], ignore_eos=True):
        break
    assert all(each.cached_tokens for each in check(outcomes(llm, PROMPTS), "in a batch"))
with spmd.LLM(model, draft="none", cache_tokens=192, **options) as llm:
    scheduler, stops = llm._engine and llm._engine._scheduler, []
    if llm.rank == 0:
        stop = scheduler._stop
        scheduler._stop = lambda sequence: (stops.append(sequence), stop(sequence))
    check(outcomes(llm, PROMPTS), "with too few pages")
    assert llm.rank or len(stops) > len(set(stops)), "none was preempted"
for how in ("ngram", draft):
    with spmd.LLM(model, draft=how, cache_tokens=192, **options) as llm:
        found = [*check(outcomes(llm, PROMPTS[:1]), how), *check(outcomes(llm, PROMPTS), how)]
        assert sum(each.drafted_tokens for each in found), how
        has_run = llm.rank or llm._engine._speculator._model_step_cost.per_row
        assert has_run or how == "ngram", "it never drafted"
