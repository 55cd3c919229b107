"""Run on every rank of a pipeline: several windows of drafts in flight change no answer."""

import json
import sys
from collections import Counter

import pytest
from drafts import record_acceptance

import spmd
from spmd.config import SamplingSettings
from spmd.engine import speculation
from spmd.engine.request import RequestOptions
from spmd.executor.runner import Runner
from spmd.sampling.grammar import GrammarCompiler
from spmd.text.output_format import OutputFormat

# Draft whether it pays or not, and however soon a tiny model's results come back.
speculation.MARGIN, speculation.RETRY_STEPS = 0.3, -1
Runner.has_result = False

model, draft, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
TEXT = "Repeat this list: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9. "
SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 5, "maxItems": 5}


def answers(engine, seen):
    start = engine.prompts.encode(TEXT)
    favoured = {"logit_bias": dict.fromkeys(engine.prompts.encode("ab")[-2:], 100)}
    samplers = [
        {"temperature": 0},
        {"temperature": 0.5, "top_p": 0.9, "frequency_penalty": 0.05, "repetition_penalty": 1.1},
        {"temperature": 0, **favoured},  # n-grams are often right
        {"temperature": 1, **favoured},
        {"temperature": 9, "top_k": 2, "stop": ["abba", "aaaa"], **favoured},
    ]

    def add(prompt, sampler, grammar=None):
        asked = {"seed": 3, "logprobs": 2, "max_tokens": 70, "ignore_eos": not grammar}
        settings = SamplingSettings(**asked | sampler)
        return engine.add(prompt, settings, RequestOptions(is_raw=True, grammar=grammar))

    def step():
        engine.step()
        for request in engine._scheduler.running:
            seen["windows"] = max(seen["windows"], len(request.windows))
        in_flight = [pair for each in engine._in_flight for pair in each.windows.items()]
        seen["spoiled"] += any(w not in r.windows and not r.completion for r, w in in_flight)

    def finish(*requests):
        while engine.is_busy:
            step()
        seen.update(drafted=sum(each.completion.drafted_tokens for each in requests))
        return [each.completion for each in requests]

    found = [done for sampler in samplers for done in finish(add(start, sampler))]
    assert found[-1].finish_reason == "stop"
    grammars = GrammarCompiler(
        engine.prompts.tokenizer, engine.runner.manifest.header.text.stop_ids
    )
    found += finish(add(start, {"temperature": 1}, grammars.start(OutputFormat(schema=SCHEMA))))
    assert len(json.loads(found[-1].text)) == 5

    cancelled = add(start[1:], samplers[2])
    while len(cancelled.texts) < 40:
        step()
    engine.cancel(cancelled)
    found += finish(add(cancelled.tokens[: len(start) + 30], samplers[1]))
    # It starts from pages that windows have filled. A recurrent state has moved on from there.
    assert found[-1].cached_tokens == 64 or engine.runner.states

    for count in (2, 4):  # they have too few pages
        found += finish(*(add(start[n + 2 :], samplers[n]) for n in range(count)))
    return [(each.token_ids, each.logprobs, each.text, each.finish_reason) for each in found]


plain = None
for how in ("none", "ngram", draft):
    with spmd.LLM(model, draft=how, cache_tokens=192, plan="pipeline", **options) as llm:
        if llm.rank == 0:
            found = answers(llm._engine, seen := Counter())
            assert found == (plain := plain or found), how
            print(json.dumps(seen))

# A mistake in the draft model's cache would change no text. As its own draft, it is always right.
checked = record_acceptance(pytest.MonkeyPatch())
with spmd.LLM(model, draft=model, context=192, plan="pipeline", **options) as llm:
    llm.generate(TEXT, raw=True, temperature=0, max_tokens=90, ignore_eos=True)
    assert llm.rank or (checked and all(checked))
