"""Starting real jobs, and checking that they leave nothing behind."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from spmd.launch import mpirun
from support import peers

HERE = Path(__file__).parent
GOLDEN = HERE.parent / "golden"
PEERS = peers.PEERS
LAUNCH = str(Path(sys.executable).with_name("spmd-launch"))
TESTNET = str(HERE.parent / "tools" / "testnet")


def thorough(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def lacks(what):
    """CI installs everything, so there it is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def python(*arguments, ranks=None):
    """A command line: alone, or under mpirun."""
    arguments = [str(argument) for argument in arguments]
    return mpirun.local_command(ranks, *arguments) if ranks else [sys.executable, *arguments]


@contextmanager
def started(command, **environment):
    """On leaving, waits a moment for every process of the job to be gone."""
    mark = uuid.uuid4().hex
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = mpirun.environment() | environment | {"SPMD_TEST_JOB": mark}
    with (
        # What a killed mpirun leaves behind trips a later one that gets its process id.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            command, env=env | {"TMPDIR": folder}, encoding="utf-8", **pipes
        ) as process,
    ):
        process.mark = mark
        try:
            yield process
            deadline = time.monotonic() + 5
            while members(mark) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not [(each.cmdline(), each.status()) for each in members(mark)]
        finally:
            for member in members(mark):
                with suppress(psutil.Error):
                    member.kill()


def members(mark):
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get("SPMD_TEST_JOB") == mark]


def run(command, stdin="", check=True, **environment):
    with started(command, **environment) as process:
        out, err = process.communicate(stdin, timeout=300)
    assert not check or process.returncode == 0, err
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def apart(*commands):
    """An mpirun line with a rank for each command."""
    words = [word for command in commands for word in (":", "-np", "1", *map(str, command))]
    return [mpirun.find_mpirun(), "--oversubscribe", *words[1:]]


def infer(model, *flags, ranks=None, stdin="", launch=python):
    """The JSON object of each answer. Every rank works, unless the flags say otherwise."""
    if not {"--plan", "--stages"} & set(flags):
        flags = (*flags, "--plan", "tensor")
    if "--device" not in flags:
        flags = (*flags, "--device", "cpu")
    done = run(launch("-m", "spmd.infer", "--model", model, "--json", *flags, ranks=ranks), stdin)
    return [json.loads(line) for line in done.stdout.splitlines()]


def refusal(command, **options):
    """The one message of a job that must fail."""
    done = run(command, check=False, **options)
    messages = [line for line in done.stderr.splitlines() if line.startswith("spmd:")]
    assert done.returncode != 0 and len(messages) == 1, done.stderr
    assert "Traceback" not in done.stderr
    return messages[0]


def logits(cases, launch=python, cluster=None, ranks=None, **options):
    """Every position's logits for each (model file, tokens), from one job."""
    with tempfile.TemporaryDirectory() as folder:
        task = {"cases": cases, "cluster": cluster or {}, **options}
        Path(folder, "task.json").write_text(json.dumps(task, default=str))
        run(launch(HERE / "write_logits.py", folder, ranks=ranks))
        return [np.load(Path(folder, f"{n}.npy")) for n in range(len(cases))]


@contextmanager
def network(slots, *rate):
    """Hosts with so many ranks each. Gives a stand-in for `python` that runs on all of them."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    up = subprocess.run([TESTNET, "up", str(len(slots)), *rate], capture_output=True, text=True)
    if up.returncode and not os.environ.get("CI"):
        pytest.skip(f"no test network: {up.stderr}")
    hosts = ",".join(f"host{n}:{count}" for n, count in enumerate(slots))
    start = [TESTNET, "mpirun", "-np", str(sum(slots)), "--host", hosts, "-x", "SPMD_CACHE"]
    start += ["-x", "SPMD_TEST_JOB"]
    try:
        yield lambda *arguments, ranks=None: [*start, *python(*arguments)]
    finally:
        subprocess.run([TESTNET, "down"], check=True)
