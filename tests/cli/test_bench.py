import json
import re

import pytest

from support import jobs, tiny

QUICK = ("-m", "spmd.bench", "collectives", "--largest", "64k", "--repeats", 1)


def test_model_reports_both_rates(model_file):
    flags = (
        "--model",
        model_file(),
        "--prefill",
        300,
        "--decode",
        4,
        "--depth",
        40,
        "--sequences",
        3,
        "--json",
    )
    speed = json.loads(jobs.run(jobs.python("-m", "spmd.bench", "model", *flags, ranks=2)).stdout)
    assert min(speed["prefill_tok_s"], speed["decode_tok_s"]) > 0
    assert len(speed["ranks"]) == 2


def test_a_model_that_overflows_ends_the_benchmark(tmp_path):
    tensors = tiny.weights(tiny.BASE)
    tensors["model.layers.0.input_layernorm.weight"][:] = 3e38
    model = tiny.write_checkpoint(tmp_path / "m", tensors=tensors)
    bench = jobs.python("-m", "spmd.bench", "model", "--model", model, "--quant", "bf16")
    assert "not finite" in jobs.refusal([*bench, "--prefill", "8", "--decode", "2"])


@pytest.mark.parametrize("ranks", [None, 3])
def test_collectives_are_all_right(ranks):
    report = json.loads(jobs.run(jobs.python(*QUICK, "--json", ranks=ranks)).stdout)
    assert {(each["op"], each["size"]) for each in report["results"]} == {
        (op, size << 10) for op in ("allreduce", "allgather", "alltoall") for size in (4, 16, 64)
    }
    assert not any(each["wrong"] for each in report["results"])


@pytest.mark.alone
def test_a_baseline_shows_that_the_network_has_become_slower(tmp_path):
    command = (*QUICK, "--op", "dispatch", "--op", "allreduce")
    with jobs.network([1, 1]) as launch:
        saved = jobs.run(launch(*command, "--json")).stdout
    (tmp_path / "good.json").write_text("\ufeff" + saved, newline="\r\n")
    with jobs.network([1, 1], "100mbit") as launch:
        table = jobs.run(launch(*command, "--baseline", tmp_path / "good.json")).stdout
    assert re.search(r"size +path +wire +time us +algbw GB/s +busbw GB/s +wrong", table)
    assert "SLOWER  host0 to host1" in table and "SLOWER  dispatch direct of 65536" in table


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--baseline", __file__), "not a valid baseline"), (("--smallest", "1G"), "--largest")],
)
def test_mistakes(flags, cause):
    assert cause in jobs.refusal(jobs.python(*QUICK, *flags, ranks=2))
