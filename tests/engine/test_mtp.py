"""The multi-token head: its logits, the text that it leaves unchanged, and its sources."""

import json
import pickle
from functools import cache

import numpy as np
import pytest

import spmd
from spmd.engine import speculation
from spmd.errors import UserError
from spmd.executor.mtp_worker import DraftStep
from spmd.io.repack import repack
from spmd.io.resolve import resolve
from spmd.io.sources.opening import open_source
from support import cases as families
from support import gguf_files, jobs, mtp_forward, tiny
from support.backends import first_device
from support.converter import converted
from support.jobs import thorough

TOLERANCE = 0.002  # of logits that are about 1; the KV cache is f16
SPLIT, ONE = {"mtp_placement": "split"}, {"mtp_placement": "one"}
FULL, REDUCED = {"mtp_vocabulary": "full"}, {"mtp_vocabulary": "reduced"}
PIPELINE = {"plan": "pipeline", "stages": 2}


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    @cache
    def make(name, quant="f16", is_gguf=False):
        folder = tmp_path_factory.mktemp("mtp")
        write = gguf_files.write_gguf if is_gguf else tiny.write_checkpoint
        if name in mtp_forward.CONFIGS:
            source = write(folder / f"{name}{'.gguf' * is_gguf}", mtp_forward.CONFIGS[name])
        else:
            source = (
                jobs.GOLDEN / f"{name}.gguf" if is_gguf else families.write(folder / name, name)
            )
        repack(open_source(str(source)), folder / "model.h5", quant)
        return folder / "model.h5"

    return make


def check_drafts(folder, cases, ranks=None, launch=jobs.python):
    """Each case is a config's name, a model file and options."""
    (folder / "cases.json").write_text(json.dumps([case[1:] for case in cases], default=str))
    jobs.run(launch(jobs.HERE / "write_drafts.py", folder, ranks=ranks))
    for n, (name, _, options) in enumerate(cases):
        head, errors = mtp_forward.head(name), []
        plan, outcomes = pickle.loads((folder / f"{n}.pickle").read_bytes())
        assert plan["is_split"] == (options.get("mtp_placement") != "one")
        is_reduced = options.get("mtp_vocabulary") == "reduced"
        ids = [*range(64), *range(288, 300)] if is_reduced else list(range(300))
        for outcome in outcomes:
            hidden = head.hidden_of(outcome["logits"])
            for length, draft, logits in outcome["drafts"]:
                assert np.flatnonzero(np.isfinite(logits[:300])).tolist() == ids
                expected = head.logits(outcome["tokens"][:length], hidden, draft)
                errors.append(np.abs(logits[ids] - expected[ids]).max())
        assert len(errors) > 100 and max(errors) < TOLERANCE, (name, options, np.sort(errors)[-5:])
        for event in ("cached", "accepted", "was_preempted"):
            assert any(each[event] and each["drafts"] for each in outcomes), event


def test_the_head_agrees_with_numpy_on_one_rank(with_head, tmp_path):
    """The cases on more ranks are from checkpoints."""
    names = *mtp_forward.CONFIGS, "glm-4.5"
    cases = [(name, with_head(name, is_gguf=True), SPLIT | FULL) for name in names]
    check_drafts(tmp_path, cases)


def test_the_head_agrees_with_numpy_on_three_ranks(with_head, tmp_path):
    cases = [
        ("dense", SPLIT | FULL | {"cluster": {"exact": True}}),
        ("moe", SPLIT | REDUCED | {"cluster": {"experts": "whole"}}),
        ("moe", ONE | FULL),
        ("glm-4.5", SPLIT | FULL),
        ("dense", SPLIT | FULL | {"cluster": PIPELINE}),
        ("moe", ONE | REDUCED | {"cluster": PIPELINE | {"shares": "0,1,1"}}),
    ]
    check_drafts(tmp_path, [(name, with_head(name), options) for name, options in cases], 3)


@pytest.mark.thorough
def test_the_head_agrees_with_numpy_beside_a_split_cache(with_head, tmp_path):
    cluster = {"cluster": {"decode_context_parallel_size": 2}}
    cases = [("dense", with_head("dense"), each | FULL | cluster) for each in (SPLIT, ONE)]
    check_drafts(tmp_path, cases, 4)


@pytest.mark.thorough
def test_the_head_runs_from_shipped_shards_of_which_some_are_empty(with_head, tmp_path):
    shipped = {"is_shipped": True}
    cases = [("dense", SPLIT | REDUCED), ("moe", ONE | FULL | {"cluster": PIPELINE})]
    check_drafts(tmp_path, [(name, with_head(name), each | shipped) for name, each in cases], 8)


@pytest.mark.parametrize(("ranks", "device"), [(None, "opencl"), thorough(3, "cpu,opencl,opencl")])
def test_the_head_agrees_with_numpy_on_opencl(with_head, tmp_path, ranks, device):
    first_device()
    cases = [
        ("dense", SPLIT | FULL),
        *[("moe", SPLIT | REDUCED), ("glm-4.5", SPLIT | FULL)] * bool(ranks),
    ]
    cases = [(name, with_head(name), options | {"device": device}) for name, options in cases]
    check_drafts(tmp_path, cases, ranks)


@pytest.mark.thorough
def test_the_head_agrees_with_numpy_from_the_files_of_llama_cpps_converter(tmp_path):
    cases = []
    for name, family in (("dense", "qwen3.5"), ("moe", "qwen3-next")):
        path = converted(tmp_path / name, family, mtp_forward.CONFIGS[name])
        cases.append((name, resolve(str(path)), SPLIT | FULL))
    check_drafts(tmp_path, cases, 2)


@pytest.mark.alone
def test_the_head_agrees_with_numpy_across_hosts(with_head, tmp_path):
    """Long steps go in halves there. An exact pipeline's last stage has no Allreduce of its own."""
    clusters = {"wire": "f32"}, PIPELINE | {"exact": True, "shares": "1,1,2,2"}
    cases = [("dense", with_head("dense"), SPLIT | FULL | {"cluster": each}) for each in clusters]
    with jobs.network([2, 1, 1]) as launch:
        check_drafts(tmp_path, cases, launch=launch)


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("dense", 2, {"plan": "tensor"} | SPLIT),
        thorough("moe", 3, {"plan": "tensor"} | ONE | REDUCED),
        thorough("glm-4.5", 3, {"plan": "tensor"} | SPLIT),
        thorough("glm-4.7-flash", 3, {"plan": "tensor"} | SPLIT),
        thorough("moe", 3, PIPELINE | SPLIT | {"exact": True}),
        thorough("dense", None, {"device": "opencl"} | REDUCED),
    ],
    ids=str,
)
def test_the_head_changes_no_token(with_head, name, ranks, options):
    arguments = with_head(name, "q4"), "mtp", json.dumps(options)
    jobs.run(jobs.python(jobs.HERE / "check_engine.py", *arguments, ranks=ranks))


def test_a_model_without_recurrent_layers_drafts_for_a_whole_batch(tmp_path, monkeypatch):
    config = mtp_forward.CONFIGS["dense"] | {"layer_types": ["full_attention"] * 3}
    source, answers = tiny.write_checkpoint(tmp_path / "plain", config), {}
    monkeypatch.setattr(speculation, "MARGIN", 0.1)
    monkeypatch.setattr(speculation, "RETRY_STEPS", -1)
    monkeypatch.setattr(speculation.Speculator, "_look_up", lambda *_: speculation.Draft())
    sampling = {"seed": 1, "temperature": 3, "max_tokens": 20, "ignore_eos": True}
    for how in ("none", "mtp"):
        with spmd.LLM(source, draft=how, device="cpu", quant="f16", context=64, batch=8) as llm:
            answers[how] = llm.generate(list("abcdefgh"), **sampling)
    assert [a.token_ids for a in answers["mtp"]] == [a.token_ids for a in answers["none"]]
    assert all(each.drafted_tokens for each in answers["mtp"])


def test_a_source_without_the_tensors_has_no_head_whatever_its_config_says(tmp_path):
    config = mtp_forward.CONFIGS["dense"]
    tensors = {name: each for name, each in tiny.weights(config).items() if "mtp" not in name}
    source = tiny.write_checkpoint(tmp_path / "bare", config, tensors)
    with pytest.raises(UserError, match="has no multi-token head for --draft mtp"):
        spmd.LLM(source, draft="mtp", device="cpu")
    keys = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    gguf = gguf_files.write_gguf(tmp_path / "bare.gguf", tiny.CONFIGS["qwen3.5"], changes=keys)
    assert open_source(str(gguf)).spec.mtp is None


def test_a_head_that_lacks_a_tensor_is_refused(tmp_path):
    tensors = tiny.weights(config := mtp_forward.CONFIGS["dense"])
    del tensors["mtp.norm.weight"]
    with pytest.raises(UserError, match=r"no tensor mtp\.norm\.weight"):
        open_source(str(tiny.write_checkpoint(tmp_path / "cut", config, tensors)))


def test_the_vocabulary_is_reduced_only_while_the_text_keeps_to_it(with_head, monkeypatch):
    with spmd.LLM(with_head("dense"), draft="mtp", device="cpu", **REDUCED) as llm:
        drafter, submit, steps = llm._engine._mtp, llm._runner.submit, []
        drafter._max_missed = 0.05
        monkeypatch.setattr(speculation, "RETRY_STEPS", -1)
        monkeypatch.setattr(speculation.Speculator, "_look_up", lambda *_: speculation.Draft())
        monkeypatch.setattr(llm._runner, "submit", lambda step: (steps.append(step), submit(step)))
        for token, is_reduced in ((5, True), (200, False)):
            steps.clear()
            llm.generate("x" * 9, raw=True, max_tokens=90, logit_bias={token: 100})
            choices = [step.is_reduced for step in steps if isinstance(step, DraftStep)]
            assert not choices[0] and choices[-1] == is_reduced


def test_the_head_changes_no_prompt_logprob(with_head):
    model, found = with_head(next(iter(mtp_forward.CONFIGS))), []
    for draft in ("none", "mtp"):
        with spmd.LLM(model, draft=draft, batch=2, device="cpu") as llm:
            prompts = [list(range(3, 80)), list(range(3, 75))]
            answers = llm.generate(prompts, prompt_logprobs=1, max_tokens=20, temperature=0)
        found.append([(each.prompt_logprobs, each.token_ids) for each in answers])
    assert found[0] == found[1]
