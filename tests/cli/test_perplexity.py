import json

import numpy as np
import pytest

from support import deci_forward, jobs, tiny

DOCS = jobs.HERE.parents[1] / "docs"
PEER_GGUF = jobs.PEERS / "gguf/SmolLM2-135M-Instruct.F16.gguf"
TEXT = "The quick brown fox jumps over the lazy dog.\n" * 15


def command(model, path, *flags, ranks=None):
    flags = ("--model", model, "--text", path, "--json", *flags)
    return jobs.python("-m", "spmd.perplexity", "--plan", "tensor", *flags, ranks=ranks)


@pytest.mark.parametrize(
    ("ranks", "encoding", "newline"), [(1, "utf-8", "\n"), (3, "utf-8-sig", "\r\n")]
)
def test_whole_windows_are_scored_from_a_fresh_start(
    model_file, tmp_path, ranks, encoding, newline
):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    surprises = []
    for window in np.reshape(tiny.byte_tokenizer().encode(TEXT).ids[:600], (2, 300)):
        logits = deci_forward.logits(tiny.CONFIGS["deci"], window[:-1])
        surprises += [*np.log(np.exp(logits).sum(-1)) - logits[range(299), window[1:]]]
    done = jobs.run(command(model_file("deci"), tmp_path / "text", "--context", 300, ranks=ranks))
    expected = {
        "perplexity": np.exp(np.mean(surprises)),
        "tokens": 598,
        "second_half_perplexity": np.exp(np.reshape(surprises, (2, 299))[:, 150:].mean()),
    }
    assert json.loads(done.stdout) == pytest.approx(expected, rel=1e-3)


def test_the_divergence_from_a_reference_is_right_with_a_split_vocabulary(
    checkpoint, model_file, tmp_path
):
    (tmp_path / "text").write_text(TEXT)
    windows = np.reshape(tiny.byte_tokenizer().encode(TEXT).ids[:200], (2, 100))
    config, changed = tiny.CONFIGS["deci"], tiny.CONFIGS["deci"] | {"rope_theta": 50.0}
    reference, own = (
        np.stack([deci_forward.logits(each, window[:-1]) for window in windows])
        for each in (config, changed)
    )
    p, q = (np.exp(each) / np.exp(each).sum(-1, keepdims=True) for each in (reference, own))
    model = tiny.write_checkpoint(tmp_path / "model", changed)
    flags = "--quant", "f16", "--reference", checkpoint("deci"), "--context", 100, "--windows", 2
    found = json.loads(jobs.run(command(model, tmp_path / "text", *flags, ranks=2)).stdout)
    assert found["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=5e-3)
    same = np.mean(p.argmax(-1) == q.argmax(-1))
    assert same < 0.97 and found["same_top_token"] == pytest.approx(same, abs=0.011)
    likelihoods = np.take_along_axis(q, windows[:, 1:, None], -1)
    assert found["perplexity"] == pytest.approx(np.exp(-np.log(likelihoods).mean()), rel=1e-3)


def test_a_reference_with_another_vocabulary_is_refused(model_file, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    other = tiny.write_checkpoint(tmp_path / "other", tiny.BASE | {"vocab_size": 1000})
    refusal = jobs.refusal(command(model_file(), tmp_path / "text", "--reference", other))
    assert "has another vocabulary" in refusal


def test_a_text_shorter_than_a_window_is_refused(model_file, tmp_path):
    (tmp_path / "text").write_text("short")
    assert "has 5 tokens" in jobs.refusal(command(model_file(), tmp_path / "text", ranks=2))


@pytest.mark.thorough
def test_a_real_model_gives_the_same_from_a_checkpoint_and_from_llama_cpps_gguf(model_file):
    if not PEER_GGUF.exists():
        pytest.skip("needs benchmarks/tools/make-gguf HuggingFaceTB/SmolLM2-135M-Instruct F16")
    models, text = (
        (model_file("HuggingFaceTB/SmolLM2-135M-Instruct"), PEER_GGUF),
        DOCS / "models.md",
    )
    asking = ("--prompt-file", text, "--max-tokens", 1)
    ours, theirs = (jobs.infer(model, *asking)[0]["prompt_token_ids"] for model in models)
    assert ours == theirs
    ours, theirs = (
        json.loads(jobs.run(command(model, text, "--windows", 2)).stdout) for model in models
    )
    assert ours == pytest.approx(theirs, rel=1e-3)
