import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spmd
from spmd.diagnosis.findings import speed_findings
from spmd.kernels.runtime import isa
from spmd.topology import limits
from spmd.topology.cluster_file import Machines, build_cluster
from support import jobs

DOCTOR = ("-m", "spmd.doctor", "--json")


def findings(command, check):
    done = jobs.run(command, check=False)
    found = json.loads(done.stdout)["findings"]
    assert all(each["fix"] for each in found if each["level"] in ("warning", "error"))
    assert bool(done.returncode) == any(each["level"] == "error" for each in found)
    return "\n".join(f"{each['level']} {each['text']}" for each in found if each["check"] in check)


def two_ranks(first, second):
    """Each with its own mpirun options and arguments."""
    start = jobs.python(ranks=1)[:-1]
    return [*start, *map(str, first), ":", "-np", "1", *map(str, second)]


@pytest.mark.skipif(len(isa.available()) < 2, reason="needs two instruction sets")
def test_crowded_cores_unused_vectors_and_a_damaged_file(model_file, tmp_path):
    content = bytearray(model_file().read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "model.h5").write_bytes(content)
    own = (sys.executable, *DOCTOR, "--threads", os.cpu_count(), "--model", tmp_path / "model.h5")
    text = findings(two_ranks(own, (*own, "--kernels", "portable")), "cores vectors model")
    assert "threads on" in text and "could run" in text and "error" in text and "damaged" in text


def test_ranks_with_other_code_are_refused(model_file, tmp_path):
    copy = shutil.copytree(Path(spmd.__file__).parent, tmp_path / "spmd")
    (copy / "plan.py").write_text("")
    other = ("--wdir", tmp_path, sys.executable)
    assert "error spmd is 0." in findings(
        two_ranks((sys.executable, *DOCTOR), (*other, *DOCTOR)), "versions"
    )
    start = ("-m", "spmd.infer", "--model", model_file())
    assert "install the same" in jobs.refusal(two_ranks((sys.executable, *start), (*other, *start)))


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_a_pinned_rank():
    core = str(min(os.sched_getaffinity(0)))
    assert "pinned to one core" in findings(["taskset", "-c", core, *jobs.python(*DOCTOR)], "cores")


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_each_rank_gets_a_numa_node(tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    for node, cpu in enumerate(cpus):
        (tmp_path / f"node{node}" / f"cpu{cpu}").mkdir(parents=True)
    script = f"""
import os, pathlib
from spmd.distributed.world import World
from spmd.topology import host
host.NODES, world = pathlib.Path({str(tmp_path)!r}), World()
host.claim_threads(world, 1)
assert os.sched_getaffinity(0) == {{{cpus}[world.rank // 2]}}
"""
    jobs.run(jobs.python("-c", script, ranks=4))


def test_a_launcher_from_another_mpi():
    assert "different MPIs" in jobs.refusal(jobs.python(*DOCTOR), PMI_SIZE="4")


@pytest.mark.alone
def test_a_slow_link_and_the_interface_in_use():
    with jobs.network([1] * 3) as launch:
        shaper = "tc qdisc add dev eth0 root tbf rate 50mbit burst 3100 limit 8mb"
        subprocess.run([jobs.TESTNET, "exec", "host2", *shaper.split()], check=True)
        text = findings(launch(*DOCTOR), "links transport")
    assert "warning host2's links carry" in text and "host1 sends by TCP over eth0" in text


def test_a_slow_rank():
    cluster = build_cluster([Machines("good", 3), Machines("hot", read_gb_s=6)])
    assert next(speed_findings(cluster)).text == "rank 3 on hot has 40% of the fastest rank's speed"


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/job/step",
            "job/memory.max": "3000000",
            "job/memory.stat": "anon 900000\nfile 2000000\nshmem 100000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "150000 100000",
        },
        {
            "membership": "4:memory:/job\n1:cpu,cpuacct:/job\n0::/",
            "memory/job/memory.limit_in_bytes": "3000000",
            "memory/job/memory.stat": "total_cache 2000000\ntotal_rss 1000000",
            "cpu/job/cpu.cfs_quota_us": "150000",
            "cpu/job/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_control_groups_limit_memory_and_cores(files, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    assert (limits.free_memory(), limits.cpu_quota()) == (2_000_000, 2)
