"""Traffic and tuning, between hosts."""

import json
import subprocess

import numpy as np
import pytest

from support import jobs

ROOT = jobs.HERE.parents[1]
# Tuning picks by timing, and on a busy machine it may pick an algorithm that sends more.
SCATTER_ONLY = """
import runpy
from spmd.comm import tuning
tuning.ALGORITHMS["auto"]["allreduce"] = ("scatter",)
runpy.run_module("spmd.infer", run_name="__main__")
"""
# Counts the checks of the network. The speeds of links and of collectives are given, not timed.
COUNTING = """
import runpy, sys
from spmd.comm import tuning
from spmd.topology import link_survey
from spmd.topology.links import Links
rate, seconds = float(sys.argv.pop(1)), float(sys.argv.pop(1))
def say(comm, what):
    if comm.rank == 0:
        print(f"[{what}]", file=sys.stderr)
def survey(comm):
    say(comm, "survey")
    return Links(*([[value] * comm.size] * comm.size for value in (50.0, 70.0, rate, 20.0)))
def check(comm, known):
    say(comm, "check")
    return known.megabytes_per_s[0][1] == rate
def time_scripts(comm, scripts, *_):
    say(comm, "timing")
    return [seconds] * len(scripts)
link_survey.survey, link_survey._still_holds = survey, check
tuning.time_scripts = time_scripts
runpy.run_module("spmd.infer", run_name="__main__")
"""


def bytes_on_links():
    lines = subprocess.check_output([jobs.TESTNET, "bytes"], text=True).splitlines()
    return np.array([line.split()[1:] for line in lines], int)


@pytest.mark.alone
def test_a_token_of_qwen3_8b_costs_under_600_kb_on_eight_hosts(tmp_path):
    """Traffic depends on the width and the depth, so the model can be thin in other ways."""
    config = json.loads((ROOT / "tests/shapes/qwen3-8b/config.json").read_text())
    thin = {"num_attention_heads": 8, "head_dim": 32, "intermediate_size": 256, "vocab_size": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | thin))
    jobs.run(jobs.python(ROOT / "benchmarks/random_model.py", tmp_path, tmp_path / "model.h5"))
    flags = ("--model", tmp_path / "model.h5", "--plan", "tensor", "--context", 64, "--json")
    flags += ("--raw", "--max-tokens", 10, "--ignore-eos", "--top-p", 0.9)
    with (
        jobs.network([1] * 8, "100mbit") as launch,
        jobs.started(launch("-c", SCATTER_ONLY, *flags)) as job,
    ):
        for prompt in "ab":
            before = bytes_on_links()
            print(prompt, file=job.stdin, flush=True)
            ranks = json.loads(job.stdout.readline())["ranks"]
        carried = (bytes_on_links() - before) / 10
        job.communicate()
    counted = np.array([(rank["sent_bytes"], rank["recv_bytes"]) for rank in ranks])
    assert counted.max() < 600_000
    elsewhere = ("--plan", "tensor", "--ranks", 8, "--link", "100mbit", "--json")
    forecast = json.loads(jobs.run(jobs.python("-m", "spmd.plan", *flags[:2], *elsewhere)).stdout)
    expected = [(rank["sent_bytes"], rank["recv_bytes"]) for rank in forecast["ranks"]]
    np.testing.assert_allclose(counted, expected, rtol=0.015)
    # A message of 544 bytes has 98 of headers, and may cause an acknowledgement of 66.
    assert (counted < carried).all() and (carried < 1.35 * counted).all(), carried / counted


@pytest.mark.alone
def test_tuning_is_kept_until_the_network_changes_and_changes_no_text(model_file, fresh_cache):
    flags = ("--model", model_file("llama", "q8_0"), "--plan", "tensor", "--stats")
    flags += ("--prompt", "hi", "--seed", 1, "--max-tokens", 30)
    runs = []
    # Both rates are limited, since the speed of an unlimited link is that of the processors.
    for rate, times in (("100mbit", 2), ("10mbit", 1)):
        with jobs.network([1] * 3, rate) as launch:
            command = launch("-m", "spmd.infer", *flags)
            runs += [jobs.run(command, SPMD_CACHE=fresh_cache) for _ in range(times)]
    assert ["Tuning collectives" in run.stderr for run in runs] == [True, False, True]
    assert "speed has changed" in runs[2].stderr
    assert all(" via f32 " in run.stderr and "allreduce: " in run.stderr for run in runs)
    assert len({run.stdout for run in runs}) == 1


@pytest.mark.alone
def test_one_check_of_the_network_serves_the_planner_and_the_tuner(model_file, fresh_cache):
    def start(megabytes_per_s, collective_seconds):
        command = launch("-c", COUNTING, megabytes_per_s, collective_seconds, *flags)
        said = jobs.run(command, SPMD_CACHE=fresh_cache).stderr
        timings = "tuned" if "Tuning collectives" in said else said.count("[timing]")
        return said.count("[check]"), said.count("[survey]"), timings

    flags = ("--model", model_file(), "--plan", "auto", "--shares", "1,1", "--device", "cpu")
    flags += ("--stages", 1, "--prompt", "hi", "--max-tokens", 2)
    with jobs.network([1] * 2) as launch:
        assert start(100, 0.001) == (0, 1, "tuned")
        assert start(100, 0.001) == (1, 0, 0)
        assert start(10, 0.001) == (1, 1, 1)  # only the survey differs, as on a busy host
        assert start(10, 0.001) == (1, 0, 0)
        assert start(1, 0.01) == (1, 1, "tuned")
