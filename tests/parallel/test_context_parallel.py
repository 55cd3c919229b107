"""Decode context parallelism on real ranks: the KV cache is split, and the answers stay."""

import json

import numpy as np
import pytest

from support import jobs, tiny
from support.backends import first_device
from support.jobs import thorough

TOLERANCE = 5e-3
ONE_KV_HEAD = {"num_attention_heads": 8, "num_key_value_heads": 1, "max_position_embeddings": 4096}


def split(size, **options):
    return {"plan": "tensor", "decode_context_parallel_size": size, **options}


@pytest.fixture(scope="module", autouse=True)
def one_kv_head():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.CONFIGS, "one-kv-head", tiny.BASE | ONE_KV_HEAD)
        yield


def test_each_of_8_ranks_holds_under_a_quarter_of_a_long_context(model_file, tmp_path):
    def measure(ranks, options):
        arguments = model_file("one-kv-head"), tmp_path, json.dumps(options)
        jobs.run(jobs.python(jobs.HERE / "measure_cache.py", *arguments, ranks=ranks))
        return [json.loads((tmp_path / f"{n}.json").read_text()) for n in range(ranks or 1)]

    (alone,), shared = measure(None, {}), measure(8, split(8))
    whole = len(alone["tokens"]) * 2 * (2 * 32 * 2)  # layers, times a key and a value in f16
    assert len(alone["tokens"]) > 2100 and alone["written"] > 0.99 * whole
    for own in shared:
        assert own["tokens"] == alone["tokens"]
        assert whole / 10 < own["written"] <= own["allocated"] < whole / 4


def check_models(model_file, names, **launch):
    found = jobs.logits([(model_file(name), tiny.TOKENS) for name in names], **launch)
    for name, logits in zip(names, found, strict=True):
        expected = np.load(jobs.GOLDEN / f"{name}.npy")
        np.testing.assert_allclose(logits[tiny.KEPT], expected, 0, TOLERANCE, err_msg=name)


@pytest.mark.parametrize(
    ("ranks", "cluster", "device"),
    [
        (5, split(3), "cpu"),  # two ranks for each KV head, and one that reads both
        thorough(8, split(4), "cpu"),  # some have no head
        thorough(8, split(2), "cpu"),
        thorough(7, split(2, plan="pipeline", stages=2), "cpu"),
        thorough(3, split(2, shares="1,2,3", collectives="mpi"), "cpu"),
        thorough(4, split(2, collectives="direct", wire="f32"), "cpu"),
        thorough(4, split(2), "opencl"),
    ],
    ids=str,
)
def test_a_split_cache_agrees_with_transformers(model_file, ranks, cluster, device):
    if device == "opencl":
        first_device()
    names = "llama3", "qwen2-window", "olmo2", "qwen3.5"
    check_models(model_file, names, ranks=ranks, cluster=cluster, device=device)


@pytest.mark.thorough
def test_on_a_rounded_wire_it_adds_little_error(model_file):
    case, expected = (model_file("llama3"), tiny.TOKENS), np.load(jobs.GOLDEN / "llama3.npy")
    found = (jobs.logits([case], ranks=4, cluster=split(size, wire="f16")) for size in (1, 2))
    copied, dealt = (np.abs(logits[tiny.KEPT] - expected).mean() for (logits,) in found)
    assert copied != dealt < 1.5 * copied


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        thorough(3, split(3)),
        thorough(3, split(3, wire="q8", cache_type="q8")),
        # Its stages are alike, since a draft model moves the cut between them.
        thorough(4, split(2, plan="pipeline", stages=2)),
        thorough(2, split(2, device="opencl")),
    ],
    ids=str,
)
def test_batches_prefixes_preemption_and_drafts_change_no_token(model_file, ranks, options):
    models = model_file("one-kv-head", "q4"), model_file("one-kv-head", "q4_0")
    jobs.run(jobs.python(jobs.HERE / "check_engine.py", *models, json.dumps(options), ranks=ranks))
