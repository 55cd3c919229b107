import json
from collections import Counter

import numpy as np
import pytest

import spmd
from spmd.engine import speculation
from spmd.errors import UserError
from support import jobs, tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("llama3", None, {}),
        ("llama3", 2, {"plan": "tensor"}),
        ("llama3", 3, {"stages": 2, "plan": "pipeline", "exact": True}),
        ("qwen3.5", None, {}),
        ("qwen3.5-moe", 3, {"plan": "tensor"}),
        jobs.thorough("qwen3-next", 3, {"stages": 2, "plan": "pipeline", "exact": True}),
        jobs.thorough("qwen3.5", 2, {"plan": "tensor", "device": "opencl"}),
        jobs.thorough("qwen2-window", 2, {"plan": "pipeline"}),
        jobs.thorough(SMOLLM2, 2, {"plan": "tensor"}),
    ],
    ids=str,
)
def test_batches_prefixes_preemption_and_drafts_change_no_token(model_file, name, ranks, options):
    models = model_file(name, "q4"), model_file(name, "q4_0")
    check = jobs.python(jobs.HERE / "check_engine.py", *models, json.dumps(options), ranks=ranks)
    jobs.run(check)


def test_the_example(model_file):
    example = jobs.HERE.parents[1] / "docs" / "example.py"
    lines = jobs.run(jobs.python(example, model_file(SMOLLM2, "q4"), ranks=2)).stdout.splitlines()
    assert "Paris" in lines[0] and "Tokyo" in lines[1] and "Rome" in lines[2] and lines[3]


def test_sampled_speculation_keeps_the_distribution(model_file, monkeypatch):
    """Third tokens, drafted by another model, against probabilities worked out without sampling."""
    monkeypatch.setattr(speculation, "MARGIN", 0)
    monkeypatch.setattr(speculation, "RETRY_STEPS", -1)
    allowed, samples = {10: 60, 20: 60, 30: 60}, 1500
    asked = {"raw": True, "temperature": 1, "logit_bias": allowed}
    with spmd.LLM(model_file("llama"), draft=str(model_file("qwen3")), batch=4) as llm:
        found = llm.generate(["ab"] * samples, max_tokens=4, logprobs=3, **asked)
    assert sum(each.drafted_tokens for each in found) > samples / 4
    probability = {
        (*each.token_ids[:n], top["id"]): np.exp(top["logprob"])
        for each in found
        for n in range(3)
        for top in each.logprobs[n]["top"]
    }
    counts = Counter(tuple(each.token_ids[:3]) for each in found)
    expected = {
        p: samples * probability[p[:1]] * probability[p[:2]] * probability[p]
        for p in probability
        if len(p) == 3
    }
    assert sum(expected.values()) == pytest.approx(samples, rel=0.02)
    # Chi-square has 26 degrees of freedom at most, and passes 75 about once in a million times.
    assert sum((counts[path] - mean) ** 2 / max(mean, 5) for path, mean in expected.items()) < 75


def test_a_token_that_the_model_suppresses_is_never_sampled(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [7], "top_p": 0.9}')
    with spmd.LLM(folder, quant="f16", device="cpu") as llm:
        for temperature in (0, 1):
            asked = {"max_tokens": 5, "logit_bias": {7: 100, 8: 50}, "logprobs": 2}
            assert llm.generate("a", temperature=temperature, **asked).token_ids == [8] * 5


def test_penalties_streams_and_mistakes(model_file):
    with spmd.LLM(model_file()) as llm:
        asked = {"raw": True, "temperature": 0, "max_tokens": 9, "logit_bias": {7: 100, 8: 93}}
        assert set(llm.generate("a", **asked).token_ids) == {7}
        assert set(llm.generate("a", frequency_penalty=2, **asked).token_ids) == {7, 8}
        assert llm.generate("a", repetition_penalty=100, **asked).token_ids[0] == 7
        pieces = llm.stream("a", seed=1, max_tokens=30)
        first, whole = next(pieces), llm.generate("a", seed=1, max_tokens=30)
        assert first + "".join(pieces) == whole.text
        mistakes = [{"temprature": 1}, {"top_p": 2}, {"logit_bias": {999: 1}}, {"max_tokens": "3"}]
        for mistake in mistakes:
            with pytest.raises(UserError, match=next(iter(mistake))):
                llm.generate(["fine", "also"], **mistake)
        with pytest.raises(UserError, match="maximum context length is"):
            llm.generate(["fine", "x" * 600])
        assert not llm._engine.is_busy
    with pytest.raises(UserError, match="closed"):
        llm.generate("a")


def test_an_interrupted_call_leaves_no_unwritten_pages_in_the_cache(model_file, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    asked = {"prompts": "x" * 100, "temperature": 0, "max_tokens": 8}
    with spmd.LLM(model_file()) as clean, spmd.LLM(model_file()) as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm._runner, "submit", interrupt)
            llm.generate(**asked)
        again = llm.generate(**asked)
        assert (again.cached_tokens, again.token_ids) == (0, clean.generate(**asked).token_ids)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ("1 / (llm.rank - 1); llm.generate('a')", True, "ZeroDivisionError"),
        ("llm.rank == 0 and print(llm.generate('a', max_tokens=2).finish_reason)", False, "length"),
        ("llm.rank == 1 and llm.generate('a')", True, "every rank must make the same calls"),
        ("llm.generate('a', top_k=-1)", True, "top_k"),
    ],
)
def test_ranks_that_part_ways_never_hang(model_file, body, status, said):
    script = f"import spmd; llm = spmd.LLM({str(model_file())!r}, plan='tensor'); {body}"
    done = jobs.run(jobs.python("-c", script, ranks=2), check=False)
    assert bool(done.returncode) == status and said in done.stdout + done.stderr


def test_a_draft_of_another_vocabulary_is_refused(model_file):
    flags = ("--model", model_file(SMOLLM2, "q4"), "--draft", model_file(), "--prompt", "hi")
    assert "another vocabulary" in jobs.refusal(jobs.python("-m", "spmd.infer", *flags))
