"""Published models against transformers in f32, by their worst logit."""

import json
import subprocess

import numpy as np
import pytest

from spmd.io.resolve import resolve
from support import jobs
from support.backends import first_device
from support.jobs import thorough
from support.real_models import REAL_MODELS

TOLERANCE = 0.05  # for logits of about 20
MAKE_GGUF = jobs.HERE.parents[1] / "benchmarks/tools/make-gguf"
LARGE = "granite-4.0-350m", "olmo-2-1b", "smollm3-3b"
pytestmark = pytest.mark.timeout(1200)


def golden_answers(name):
    return list(map(json.loads, (jobs.GOLDEN / f"{name}.jsonl").read_text().splitlines()))


def worst_error(model, answers, **launch):
    """An MoE model is made to use the experts that transformers chose, since the f16 cache can
    tip a near-tie between two of them. `test_routing` checks the choice itself."""
    cases = [(model, a["prompt_ids"] + [best[0] for best in a["best_ids"][:-1]]) for a in answers]
    routing = [each.get("routing") for each in answers]
    errors = []
    for golden, logits in zip(answers, jobs.logits(cases, routing=routing, **launch), strict=True):
        ids = np.array(golden["best_ids"])
        found = np.take_along_axis(logits[-len(ids) :], ids, axis=1)
        errors.append(np.abs(found - golden["best_logits"]).max())
    print(f"worst logit: {max(errors):.4f}")
    return max(errors)


def check_text(model, name, golden, **launch):
    """The prompt has the same ids, and greedy text is equal up to a near-tie."""
    greedy = "--temperature", 0, "--max-tokens", 48, "--context", 512, "--prompt", golden["prompt"]
    (answer,) = jobs.infer(model, *greedy, "--system", REAL_MODELS[name].system, **launch)
    assert answer["prompt_token_ids"] == golden["prompt_ids"]
    if answer["text"] != golden["text"]:
        at = next(n for n, id in enumerate(answer["token_ids"]) if id != golden["best_ids"][n][0])
        assert golden["best_logits"][at][0] - golden["best_logits"][at][1] < 2 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "ranks", "device"),
    [
        ("smollm2-135m", 2, "cpu"),
        ("smollm2-135m", 2, "cpu,opencl"),
        thorough("smollm2-135m", 1, "opencl"),
        thorough("smollm2-135m", 5, "cpu"),
        *(thorough("granite-3.1-moe", ranks, "cpu") for ranks in (1, 3)),
        thorough("granite-3.1-moe", 2, "cpu,opencl"),
    ],
)
def test_logits(model_file, name, ranks, device):
    if "opencl" in device:
        first_device()
    answers = golden_answers(name)[: 1 if "opencl" in device else None]
    model = model_file(REAL_MODELS[name].repo)
    assert worst_error(model, answers, ranks=ranks, device=device) < TOLERANCE


@pytest.mark.parametrize("name", ["smollm2-135m", thorough("granite-3.1-moe")])
def test_greedy_text(model_file, name):
    for golden in golden_answers(name):
        check_text(model_file(REAL_MODELS[name].repo), name, golden, ranks=2)


@pytest.mark.thorough
def test_routing(model_file):
    """Left to choose its own experts, a real MoE model mostly has transformers' logits."""
    golden = golden_answers("granite-3.1-moe")[0]
    tokens, ids = golden["prompt_ids"], np.array(golden["best_ids"])
    model = model_file(REAL_MODELS["granite-3.1-moe"].repo)
    (logits,) = jobs.logits([(model, tokens + ids[:-1, 0].tolist())])
    found = np.take_along_axis(logits[-len(ids) :], ids, axis=1)
    assert np.median(np.abs(found - golden["best_logits"])) < TOLERANCE


@pytest.mark.large
@pytest.mark.parametrize("source", ["checkpoint", "gguf"])
@pytest.mark.parametrize("name", LARGE)
def test_a_family_from_each_source_on_each_backend(name, source):
    first_device()
    path = REAL_MODELS[name].repo
    if source == "gguf":
        path = subprocess.check_output([MAKE_GGUF, path, "F16"], text=True).strip()
    model, answers = resolve(path, "f16"), golden_answers(name)
    try:
        check_text(model, name, answers[0], ranks=1)
        for ranks, device in ((1, "cpu"), (3, "cpu"), (1, "opencl"), (3, "opencl")):
            assert worst_error(model, answers, ranks=ranks, device=device) < TOLERANCE
    finally:
        model.unlink()
