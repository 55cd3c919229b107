"""Steps and loads that stall although every rank is alive, and those that are only slow."""

import json
import mmap
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from spmd.distributed.progress import Progress
from spmd.kernels.backend import Timeline
from support import jobs
from support.jobs import thorough

FROZEN = """
import os, runpy, time
from spmd.kernels.cpu.executable import CpuExecutable
def spin(*_):
    while True:
        pass
if os.environ.get("PMIX_RANK", "0") == "{rank}":
    CpuExecutable.run = {how}
runpy.run_module("spmd.{command}", run_name="__main__")
"""
SLEEP = "lambda *_: time.sleep(1000)"
# Rank 1 breaks its link to rank 2 when it reaches one stage of the load.
BREAKING = """
import os, pkgutil, runpy, subprocess, sys
owner, name, testnet = pkgutil.resolve_name(sys.argv.pop(1)), sys.argv.pop(1), sys.argv.pop(1)
stage = getattr(owner, name)
def breaking(*args, **options):
    subprocess.run([testnet, "sever", "host1", "host2"], check=True)
    return stage(*args, **options)
if os.environ["PMIX_RANK"] == "1":
    setattr(owner, name, breaking)
runpy.run_module("spmd.infer", run_name="__main__")
"""
CLIENT = """
import json, urllib.request as r
body = json.dumps({"prompt": "a", "max_tokens": 50}).encode()
headers = {"Content-Type": "application/json"}
try:
    r.urlopen(r.Request("http://127.0.0.1:8080/v1/completions", body, headers))
except r.HTTPError as error:
    print(error.code, error.read().decode())
"""


def test_a_frozen_step_on_one_rank_fails_health(model_file):
    script = FROZEN.format(rank=0, how=SLEEP, command="serve")
    flags = "--model", model_file(), "--port", 0, "--json", "--timeout", 1, "--device", "cpu"
    with jobs.started(jobs.python("-c", script, *flags)) as job:
        url = json.loads(job.stdout.readline())["url"]
        time.sleep(2.5)  # an idle server makes no progress either
        assert urllib.request.urlopen(f"{url}/health").status == 200
        ask = urllib.request.Request(
            f"{url}/v1/completions", b'{"prompt": "a"}', {"Content-Type": "application/json"}
        )
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(ask, timeout=60)
        with pytest.raises(OSError):
            urllib.request.urlopen(f"{url}/health")
        assert "no progress for 2 s" in job.communicate(timeout=30)[1] and job.returncode == 75


@pytest.mark.parametrize(("plan", "how"), [("tensor", SLEEP), thorough("pipeline", "spin")])
def test_a_frozen_step_on_a_worker(model_file, plan, how):
    script = FROZEN.format(rank=1, how=how, command="infer")
    flags = "--model", model_file(), "--prompt", "hi", "--plan", plan, "--timeout", 2
    message = jobs.refusal(jobs.python("-c", script, *flags, "--device", "cpu", ranks=2))
    assert "no progress" in message and "rank 1 on" in message


def sever(first, second):
    subprocess.run([jobs.TESTNET, "sever", f"host{first}", f"host{second}"], check=True)


@pytest.mark.alone
@pytest.mark.parametrize("plan", ["pipeline", thorough("tensor")])
def test_a_link_between_two_workers_breaks(model_file, plan):
    flags = "--model", model_file(), "--plan", plan, "--collectives", "ring", "--timeout", 3
    with (
        jobs.network([1] * 3) as start,
        jobs.started(start("-m", "spmd.serve", "--json", *flags)) as job,
    ):
        assert job.stdout.readline()
        sever(1, 2)
        said = jobs.run([jobs.TESTNET, "exec", "host0", sys.executable, "-c", CLIENT]).stdout
        assert said.startswith("503") and "no progress" in said
        assert job.communicate(timeout=30)[1].count("spmd: error: lost a step") == 1


@pytest.mark.alone
def test_a_link_that_is_broken_from_the_start(model_file):
    with jobs.network([1] * 4) as start:
        sever(1, 2)
        message = jobs.refusal(start("-m", "spmd.infer", "--model", model_file(), "--timeout", 3))
    assert "the link from rank 1 on host1 to rank 2" in message


@pytest.mark.alone
@pytest.mark.parametrize(
    ("owner", "stage"),
    [
        ("spmd.comm.group:Group", "__init__"),
        ("spmd.comm.stopwatch", "_time"),
        thorough("spmd.topology.host", "claim_threads"),
        thorough("spmd.topology.link_survey", "_round_trips"),
        thorough("spmd.comm.tuning", "overlap_fraction"),
    ],
)
def test_a_link_breaks_while_the_model_loads(model_file, fresh_cache, owner, stage):
    flags = "--model", model_file(), "--plan", "tensor", "--prompt", "hi", "--timeout", 3
    with jobs.network([1] * 3) as start:
        command = start("-c", BREAKING, owner, stage, jobs.TESTNET, *flags, "--device", "cpu")
        message = jobs.refusal(command, SPMD_CACHE=fresh_cache)
    assert "lost a collective, which made no progress" in message and "rank 2 on host2" in message


@pytest.mark.parametrize("slow_rank", [0, thorough(1)])
def test_ranks_may_wait_for_one_that_is_slow_to_load(slow_rank):
    script = f"""
import time
from spmd.cli.job import job
with job(timeout=1.5) as world:
    with world.together():
        time.sleep(5 * (world.rank == {slow_rank}))
"""
    jobs.run(jobs.python("-c", script, ranks=2))


@pytest.mark.alone
def test_a_slow_transfer_outside_a_step_is_not_blamed():
    """Both ranks wait for several timeouts while one message crosses, as a shard's may."""
    script = """
import subprocess
from spmd.cli.job import job
from spmd.distributed.mailbox import Mailbox, Topic
with job(timeout=3) as world:
    mailbox = Mailbox(world.fatal_copy())
    if world.is_root:
        shaper = "tc qdisc add dev eth0 root tbf rate 150kbit burst 3100 latency 500ms"
        subprocess.run(shaper.split(), check=True)
        mailbox.post([1], Topic.SHARD, bytes(220_000))
        mailbox.flush()
    else:
        assert len(mailbox.take(0, Topic.SHARD, bytes)) == 220_000
"""
    with jobs.network([1] * 2) as start:
        jobs.run(start("-c", script))


def test_a_step_may_wait_for_a_rank_that_is_in_its_script(model_file):
    script = f"""
import spmd, time
with spmd.LLM({str(model_file())!r}, plan="tensor", timeout=1.5, device="cpu") as llm:
    time.sleep(4.5 * llm.rank)
    assert llm.generate("a", max_tokens=1).token_ids
"""
    jobs.run(jobs.python("-c", script, ranks=2))


@pytest.mark.alone
def test_a_slow_link_is_not_blamed(model_file):
    """One op of the prompt's step takes several timeouts to cross it."""
    flags = "--model", model_file(), "--plan", "pipeline", "--timeout", 3, "--max-tokens", 1
    with jobs.network([1] * 2) as start, jobs.started(start("-m", "spmd.infer", *flags)) as job:
        while "Type a message" not in (line := job.stderr.readline()):
            assert line
        shaper = "tc qdisc add dev eth0 root tbf rate 150kbit burst 3100 latency 500ms"
        subprocess.run([jobs.TESTNET, "exec", "host0", *shaper.split()], check=True)
        said = job.communicate("x" * 230 + "\n", timeout=120)[1]
        assert job.returncode == 0, said


@pytest.mark.parametrize("is_sync", [False, True])
def test_what_counts_as_progress_within_one_op(tmp_path, is_sync):
    clock, progress = np.array([5, 9, 0]), Progress(ranks=2)
    timeline = Timeline([None, None], np.array([False, is_sync]), clock)
    progress.watch([SimpleNamespace(timeline=timeline)], is_on_device=False)

    def moves_by(work):
        """The majority of five checks, since the first run of any code may read the disk."""
        verdicts = []
        with ThreadPoolExecutor(1) as watchdog:
            for _ in range(5):
                watchdog.submit(progress.has_moved).result()
                work()
                verdicts.append(watchdog.submit(progress.has_moved).result())
        return sum(verdicts) > 2

    def nap():
        for _ in range(100):
            time.sleep(1e-4)

    def compute():
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    def receive():
        reader, writer = os.pipe()
        os.write(writer, bytes(4000))
        os.read(reader, 4000)
        os.close(reader), os.close(writer)

    def next_step():
        clock[:] += 10 * (clock > 0)

    def read_cold_page():
        with (tmp_path / "weights").open("w+b") as file:
            os.write(file.fileno(), bytes(mmap.PAGESIZE))
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with mmap.mmap(file.fileno(), 0) as pages:
                pages[0]

    with progress:
        assert not moves_by(nap)
        assert moves_by(compute) != is_sync  # a collective spins while it waits
        assert moves_by(receive) and moves_by(next_step)
        if os.major(tmp_path.stat().st_dev):  # it is on a disk
            assert moves_by(read_cold_page)
