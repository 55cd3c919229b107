"""Ranks that mpirun starts through a script, and bindings that the user asks for."""

import json
import os
import sys

import pytest

from spmd.launch.mpirun import find_mpirun
from spmd.topology import host
from support import jobs

CPUS = sorted(os.sched_getaffinity(0))
CLAIM = """
import json, os
from spmd.distributed.world import World
from spmd.topology import host
print(json.dumps([host.claim_threads(World(), None), sorted(os.sched_getaffinity(0))]))
"""
WRAPPER = ["sh", "-c", '"$@"; exit $?', "wrapper"]
LAST = ["taskset", "-c", str(CPUS[-1])]


def claim(before=(), options=(), wrappers=()):
    command = [*before, find_mpirun(), "-np", "1", *options, *wrappers, sys.executable, "-c", CLAIM]
    return json.loads(jobs.run(command).stdout)


@pytest.mark.skipif(len(host.cores_of(set(CPUS))) < 2, reason="needs two cores")
class TestThreads:
    @pytest.mark.parametrize("depth", [0, 1, 2])
    def test_a_rank_gets_what_it_would_get_alone(self, depth):
        alone = json.loads(jobs.run(jobs.python("-c", CLAIM)).stdout)
        assert claim(wrappers=WRAPPER * depth) == alone

    @pytest.mark.parametrize(
        "how", [{"before": LAST}, {"wrappers": LAST}, {"wrappers": WRAPPER + LAST}]
    )
    def test_taskset_is_kept(self, how):
        assert claim(**how) == [1, CPUS[-1:]]

    @pytest.mark.parametrize("options", [("--bind-to", "core"), ("--map-by", "slot:PE=1")])
    def test_a_binding_that_was_asked_for_is_kept(self, options):
        threads, cpus = claim(options=options, wrappers=WRAPPER)
        assert threads == len(host.cores_of(set(cpus))) == 1


BYPASS = """
import os
from spmd.cli.streams import bypass_mpirun
bypass_mpirun()
print(os.fstat(1).st_ino)
"""


def test_output_bypasses_mpirun_through_a_wrapper():
    command = [find_mpirun(), "-np", "1", *WRAPPER, sys.executable, "-c", BYPASS, "--output", "x"]
    with jobs.started(command) as job:
        pipe = os.fstat(job.stdout.fileno()).st_ino
        assert int(job.communicate()[0]) == pipe


@pytest.mark.parametrize("script", ['"$@" | cat >$0', 'exec "$@" >$0'])
def test_a_wrappers_redirection_is_kept(tmp_path, script):
    wrapper = "sh", "-c", script, tmp_path / "log"
    assert not jobs.run([find_mpirun(), "-np", "1", *wrapper, sys.executable, "-c", BYPASS]).stdout
    assert (tmp_path / "log").read_text()
