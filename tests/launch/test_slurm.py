"""The example scripts, on a real Slurm of one node."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from support import jobs
from support.batches import count_results, read_results, write_requests
from support.jobs import until

pytestmark = pytest.mark.alone
SLURM, EXAMPLES = str(jobs.HERE.parent / "tools" / "testslurm"), jobs.HERE.parents[1] / "hostfiles"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if os.geteuid() != 0:
        pytest.skip("needs root")
    if not shutil.which("slurmctld"):
        jobs.lacks("Debian's slurmctld, slurmd, slurm-client and libpmix-dev")
    up = subprocess.run([SLURM, "up", "4"], capture_output=True, text=True)
    if up.returncode:
        jobs.lacks(f"a Slurm that starts: {up.stderr}")
    yield
    subprocess.run([SLURM, "down"], check=True)


def slurm(*words):
    """Slurm's own processes outlive the command, so they are not counted as left behind."""
    command = [SLURM, "exec", *map(str, words)]
    done = subprocess.run(command, env=jobs.mpirun.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def submit(folder, *words):
    return slurm("sbatch", "--parsable", "--output", folder / "log", *words)


def state(job):
    return slurm("squeue", "--noheader", "--jobs", job, "--format", "%T")


@pytest.fixture(scope="module")
def batch(model_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    files = model_file(), write_requests(folder, 200, tokens=60)
    jobs.run(
        jobs.python(
            "-m", "spmd.infer", "--model", files[0], "--input", files[1], "--output", folder / "out"
        )
    )
    return files, read_results(folder / "out")


def test_a_job_that_is_warned_and_then_cancelled_gives_each_result_once(batch, tmp_path):
    (files, expected), out = batch, tmp_path / "out"
    words = "--ntasks-per-node=2", EXAMPLES / "batch.sbatch", *files, out, "--exact", "--batch", 1
    job = submit(tmp_path, *words, "--plan", "tensor")
    until(lambda: count_results(out) > 10)
    slurm("scancel", "--signal=USR1", job)
    until(lambda: state(job) == "PENDING")
    saved = count_results(out)
    assert "the same command goes on" in (tmp_path / "log").read_text()
    # Slurm holds a requeued job for two minutes, and kills one that starts in the second it ended.
    time.sleep(1)
    slurm("scontrol", "update", f"job={job}", "StartTime=now")
    until(lambda: count_results(out) > saved + 10)
    slurm("scancel", job)
    until(lambda: not state(job))
    assert count_results(out) < 200
    job = submit(tmp_path, *words)
    until(lambda: not state(job))
    assert read_results(out) == expected
    assert "UCX" not in (tmp_path / "log").read_text()


def test_an_array(batch, tmp_path):
    job = submit(tmp_path, "--array=1-2", EXAMPLES / "array.sbatch", *batch[0], tmp_path / "out")
    until(lambda: not state(job))
    assert read_results(*tmp_path.glob("out.?.jsonl")) == batch[1]


def test_a_server_under_the_launcher(model_file, tmp_path, monkeypatch):
    monkeypatch.setenv("SPMD_API_KEY", "sesame")
    job = submit(tmp_path, "--ntasks-per-node=2", EXAMPLES / "serve.sbatch", model_file())
    until(lambda: (tmp_path / "log").exists() and "Serving" in (tmp_path / "log").read_text())
    ask = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8080/health').status)"
    assert slurm(sys.executable, "-c", ask) == "200"
    slurm("scancel", job)
    until(lambda: not state(job))
    said = (tmp_path / "log").read_text()
    assert "node0:2" in said and "sesame" not in said and "restart 1" not in said


def test_threads_and_memory_come_from_the_allocation(model_file):
    start = "srun", "--mpi=pmix", "-n", 1, "-c", 1, sys.executable, "-m"
    flags = "--model", model_file(), "--json", "--prompt", "hi", "--max-tokens", 1
    assert json.loads(slurm(*start, "spmd.infer", *flags))["ranks"][0]["threads"] == 1
    with pytest.raises(AssertionError, match="MB short"):
        slurm("env", "SLURM_MEM_PER_NODE=100", *start, "spmd.infer", *flags)


def test_plain_srun_is_caught():
    with pytest.raises(AssertionError, match="use srun --mpi=pmix"):
        slurm("srun", "-n", 2, sys.executable, "-m", "spmd.doctor")


def test_ranks_on_one_node_open_no_port():
    start = "srun", "--mpi=pmix", "-n", 2, sys.executable
    assert slurm(*start, jobs.HERE / "print_ports.py") == "[[], []]"
