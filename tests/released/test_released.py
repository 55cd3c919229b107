"""Files that a release wrote give the results that they gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from spmd.io.model_file import Manifest
from support import batches, jobs, tiny

FOLDER = Path(__file__).with_name("2f13395")
MODELS = sorted(FOLDER.glob("*.h5"))
MOE = FOLDER / "mixture-q4.h5"


def test_the_models_cover_every_released_weight_format():
    found = {name for model in MODELS for name in Manifest.read(model).header.formats.values()}
    integers = "q4_0 q4_1 q5_0 q5_1 q8_0 q4_k q5_k q6_k q4_s q5_s q6_s"
    assert found == {"f32", "f16", "bf16", *integers.split()}


@pytest.mark.parametrize("ranks", [None, jobs.thorough(3)])
def test_models_give_their_logits(ranks):
    cases = [(model, tiny.TOKENS[:40]) for model in MODELS]
    found = jobs.logits(cases, ranks=ranks, cluster={"exact": True})
    for model, logits in zip(MODELS, found, strict=True):
        expected = np.load(model.with_suffix(".npy"))
        np.testing.assert_allclose(logits[tiny.KEPT], expected, atol=1e-5, err_msg=model.name)


def test_a_saved_plan_runs():
    flags = "--prompt", "Hello", "--max-tokens", 12, "--seed", 1, "--ignore-eos"
    (answer,) = jobs.infer(MOE, *flags, "--plan", FOLDER / "plan.json", ranks=3)
    expected = json.loads((FOLDER / "plan-answer.json").read_text())
    assert answer["token_ids"] == expected["token_ids"]
    assert [rank["layers"] for rank in answer["ranks"]] == expected["layers"]


def test_a_half_done_job_resumes(tmp_path):
    for name in ("half.jsonl", "half.jsonl.job"):
        shutil.copy(FOLDER / name, tmp_path)
    files = "--input", FOLDER / "in.jsonl", "--output", tmp_path / "half.jsonl"
    command = jobs.python("-m", "spmd.infer", "--model", MOE, *files, "--top-k", 20, "--json")
    assert json.loads(jobs.run(command).stdout)["resumed"] == 4
    expected = batches.read_results(FOLDER / "whole.jsonl")
    assert batches.read_results(tmp_path / "half.jsonl") == expected


def test_a_script_catches_mistakes_by_the_name_in_the_manual():
    script = """import spmd
try:
    spmd.LLM("/no/such/model.h5")
except spmd.io.errors.UserError as error:
    print(error)"""
    assert "model.h5" in jobs.run(jobs.python("-c", script)).stdout
