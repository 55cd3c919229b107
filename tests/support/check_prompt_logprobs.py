"""Run on every rank: a prompt has the same logprobs, however they come to be computed."""

import json
import sys

import spmd
from spmd.kernels.backend import PAGE

model, prompts, options = sys.argv[1], *map(json.loads, sys.argv[2:])
SCORE = {"prompt_logprobs": 2, "max_tokens": 0}
ANSWER = {"prompt_logprobs": 2, "max_tokens": 70, "temperature": 0, "ignore_eos": True}


def logprobs(answers):
    return [each.prompt_logprobs for each in answers]


def forget(llm):
    if llm.rank == 0:
        llm._engine._reset()
        llm._engine._logprobs_cache._pages.clear()


with spmd.LLM(model, batch=4, context=256, cache_tokens=256, **{"device": "cpu"} | options) as llm:
    alone = []
    for prompt in prompts:
        forget(llm)
        alone.append(llm.generate(prompt, **SCORE))
    assert not any(each.cached_tokens or each.token_ids for each in alone)

    forget(llm)
    together = llm.generate(prompts, **SCORE)
    assert logprobs(together) == logprobs(alone)
    assert all(each.cached_tokens >= PAGE for each in together[1:3])

    forget(llm)
    llm.generate(prompts[0], max_tokens=1)  # these pages have no logprobs
    in_turn = [llm.generate(each, **SCORE) for each in prompts]
    assert logprobs(in_turn) == logprobs(alone)
    assert not in_turn[0].cached_tokens and in_turn[1].cached_tokens

    forget(llm)
    stops = []
    if llm.rank == 0:
        scheduler = llm._engine._scheduler
        schedule = scheduler.schedule

        def preempting(*limits):
            for each in list(scheduler.running):
                if each.computed > PAGE + 8 and each not in stops:  # in the middle of its prompt
                    stops.append(each)
                    scheduler._preempt(each)
            return schedule(*limits)

        scheduler.schedule = preempting
    answers = llm.generate(prompts, **ANSWER)
    assert logprobs(answers) == logprobs(alone) and (llm.rank or stops)
    plain = llm.generate(prompts, **ANSWER | {"prompt_logprobs": None})
    assert [each.token_ids for each in answers] == [each.token_ids for each in plain]
    if llm.rank == 0:
        print(json.dumps(logprobs(alone)))
