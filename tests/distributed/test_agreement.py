"""Ranks that were given different flags."""

import json

import pytest

from support import jobs
from support.batches import write_requests
from support.jobs import thorough


def infer(model, *flags):
    return jobs.python("-m", "spmd.infer", "--model", model, "--max-tokens", 2, *flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--plan", "tensor"), "--plan is auto for rank 0"),
        (("--exact",), "--exact is unset for rank 0"),
        (("--tempo", 1), "rank 1 on"),
        thorough(("--wire", "q8"), "but q8 for rank 1"),
        thorough(("--collectives", "mpi"), "--collectives"),
        thorough(("--cache-type", "q8"), "--cache-type"),
        thorough(("--context", 64), "--context"),
        thorough(("--trace", "trace.json"), "--trace"),
        thorough(("--input", "a", "--output", "b"), "--input"),
    ],
)
def test_the_flag_is_named(model_file, flags, cause):
    assert cause in jobs.refusal(jobs.apart(infer(model_file()), infer(model_file(), *flags)))


def test_different_commands(model_file):
    message = jobs.refusal(jobs.apart(infer(model_file()), jobs.python("-m", "spmd.doctor")))
    assert "runs spmd.infer, but rank 1" in message and "runs spmd.doctor" in message


def test_a_bad_variable_on_one_rank(model_file):
    other = "env", "SPMD_TIMEOUT=soon", *infer(model_file())
    assert "SPMD_TIMEOUT" in jobs.refusal(jobs.apart(infer(model_file()), other))


def test_replicas_must_sample_alike(model_file, tmp_path):
    own = infer(model_file(), "--input", write_requests(tmp_path, 2), "--output", tmp_path / "out")
    assert "--top-k" in jobs.refusal(jobs.apart(own, [*own, "--top-k", 1]))


def test_flags_that_may_differ(model_file):
    first = infer(model_file(), "--prompt", "hi", "--json", "--context", 64, "--seed", 1)
    second = infer("elsewhere.h5", "--threads", 2, "--device", "cpu", "--timeout", 40)
    done = jobs.run(jobs.apart([*first, "--plan", "tensor"], [*second, "--plan", "TENSOR"]))
    assert json.loads(done.stdout)["ranks"][1]["threads"] == 2


def test_a_scripts_options(model_file):
    script = f"""
import os, pytest, spmd
from spmd.errors import UserError
rank = int(os.environ["PMIX_RANK"])
for options in ({{"exact": bool(rank)}}, {{"batch": 1 + rank}}):
    with pytest.raises(UserError, match=f"^{{list(options)[0]}} is .* for rank 1"):
        spmd.LLM({str(model_file())!r}, **options)
with spmd.LLM("elsewhere" if rank else {str(model_file())!r}, threads=1 + rank) as llm:
    assert llm.generate("a", max_tokens=1).token_ids
"""
    jobs.run(jobs.python("-c", script, ranks=2))
