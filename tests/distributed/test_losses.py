"""Ranks that are killed, frozen and unplugged."""

import json
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from support import jobs
from support.batches import count_results, read_results, write_requests
from support.jobs import thorough, until

FAULTS = "kill", "freeze", "unplug", "kill rank 0"
TIMEOUT = 3
CLIENT = """
import json, sys, openai
client = openai.OpenAI(base_url="http://127.0.0.1:8080/v1", api_key="none", max_retries=0)
ask = dict(model="", prompt="a", max_tokens=500, extra_body={"ignore_eos": True})
try:
    print(flush=True)
    while True:
        client.completions.create(**ask, n=32)
except openai.APIStatusError as error:
    print(error.status_code, error.message)
print(client.with_options(max_retries=9).completions.create(**ask).usage.completion_tokens)
"""


def ranks_of(job):
    found = {}
    for process in jobs.members(job.mark):
        with suppress(psutil.Error):
            if "PMIX_RANK" in process.environ() and process.parent().name().startswith("prte"):
                found[int(process.environ()["PMIX_RANK"])] = process
    return found


def launch(folder, hosts, *words):
    (folder / "hosts").write_text("".join(f"host{n}\n" for n in range(hosts)))
    flags = "--hostfile", folder / "hosts", "--ssh", f"{jobs.TESTNET} agent", "--restarts", 2
    return list(map(str, [jobs.TESTNET, "exec", "host0", jobs.LAUNCH, *flags, *words]))


def pull_plug(host):
    subprocess.run([jobs.TESTNET, "cut", f"host{host}"], check=True)


@pytest.fixture(scope="module")
def batch(model_file, tmp_path_factory):
    """Its flags, and its results when nothing goes wrong."""
    folder = tmp_path_factory.mktemp("batch")
    flags = "--model", model_file("llama3", "q4"), "--input", write_requests(folder, 200), "--exact"
    jobs.run(jobs.python("-m", "spmd.infer", *flags, "--output", folder / "out"))
    return (*flags, "--batch", 2, "--plan", "tensor"), read_results(folder / "out")


@pytest.mark.alone
@pytest.mark.parametrize("seed", [n if n in (4, 7) else thorough(n) for n in range(20)])
def test_a_batch_job_survives(batch, tmp_path, seed):
    (flags, expected), rng, out = batch, random.Random(seed), tmp_path / "out"
    fault, results = FAULTS[seed % len(FAULTS)], rng.randrange(-60, 170)
    victim = 0 if fault == "kill rank 0" else rng.choice([1, 2])
    command = launch(tmp_path, 3, "infer", *flags, "--output", out, "--timeout", TIMEOUT)
    with jobs.network([1] * 3), jobs.started(command) as job:
        until(lambda: len(ranks_of(job)) == 3)
        rank = ranks_of(job)[victim]
        time.sleep(max(-results / 30, 0))  # some are struck while they start
        until(lambda: count_results(out) >= results)
        if fault == "unplug":
            pull_plug(victim)
        else:
            rank.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
        said = job.communicate(timeout=120)[1]
        assert job.returncode == 0 and "restart 1 of 2" in said and "restart 2" not in said, said
    assert read_results(out) == expected
    assert (f"leaving a host out: host{victim}" in said) == (fault == "unplug")


@pytest.mark.alone
@pytest.mark.parametrize(("victim", "fault"), [(2, "unplug"), (0, "freeze")])
def test_under_plain_mpirun_the_others_name_the_host_and_exit(model_file, victim, fault):
    flags = "--model", model_file(), "--plan", "tensor", "--timeout", TIMEOUT
    with jobs.network([1] * 3) as start, jobs.started(start("-m", "spmd.infer", *flags)) as job:
        while "Type a message" not in (line := job.stderr.readline()):
            assert line
        ranks, struck = ranks_of(job), time.monotonic()
        ranks[victim].suspend() if fault == "freeze" else pull_plug(victim)
        while "spmd: error" not in (line := job.stderr.readline()):
            assert line
        assert f"lost rank {victim} on host{victim}" in line
        assert time.monotonic() < struck + TIMEOUT + 0.5
        others = [rank for n, rank in ranks.items() if (n, fault) != (victim, "freeze")]
        until(lambda: all(not r.is_running() or r.status() == "zombie" for r in others), 3)
        for process in jobs.members(job.mark):
            with suppress(psutil.Error):
                process.kill()


@pytest.mark.alone
def test_a_server_comes_back_on_its_port(model_file, tmp_path):
    flags = "serve", "--model", model_file(), "--plan", "tensor", "--timeout", TIMEOUT, "--json"
    with (
        jobs.network([1] * 3),
        jobs.started(launch(tmp_path, 3, *flags)) as job,
    ):
        assert json.loads(job.stdout.readline())["url"].endswith(":8080")
        with jobs.started([jobs.TESTNET, "exec", "host0", sys.executable, "-c", CLIENT]) as client:
            client.stdout.readline()
            pull_plug(2)
            said = client.communicate(timeout=90)[0]
        assert said.startswith("503") and "lost rank 2 on host2" in said and said.endswith("500\n")
        job.terminate()
        assert "on host0, host1\n" in job.communicate(timeout=30)[1]


@pytest.mark.alone
def test_slow_steps_long_loads_and_busy_scripts_are_not_losses(model_file):
    script = f"""
import ctypes, os, spmd
from spmd.executor import loading
from spmd.kernels.cpu.executable import CpuExecutable
def slowed(function):
    return lambda *args: (ctypes.CDLL(None).usleep(2_200_000), function(*args))[1]
if os.environ["PMIX_RANK"] == "1":
    loading.map_parts, CpuExecutable.run = slowed(loading.map_parts), slowed(CpuExecutable.run)
with spmd.LLM({str(model_file())!r}, plan="tensor", timeout=1.5, device="cpu") as llm:
    ctypes.PyDLL(None).usleep(2_200_000 * llm.rank)  # which holds the GIL
    assert llm.generate("a", max_tokens=1).token_ids
"""
    jobs.run(jobs.python("-c", script, ranks=2))
