"""A rank's share of its host's cores and memory."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from spmd.comm.environment import under_open_mpi
from spmd.comm.world import World

CGROUPS = Path("/sys/fs/cgroup")


def granted_cpus() -> set[int]:
    """Open MPI binds a rank to one core unasked. What the job was given, mpirun still has."""
    cpus = os.sched_getaffinity(0)
    if under_open_mpi():
        with suppress(OSError):
            return cpus | os.sched_getaffinity(os.getppid())
    return cpus


def claim_threads(world: World, wanted: int | None) -> int:
    """Picks a thread count, and widens this rank's binding if that is too narrow for it."""
    granted = granted_cpus()
    sharers = sum(bool(granted & theirs) for theirs in world.neighbours.allgather(granted))
    fair = min(_cores(granted) // sharers, _cpu_quota() // world.neighbours.size)
    threads = wanted or max(fair, 1)
    if _cores(os.sched_getaffinity(0)) < threads:
        os.sched_setaffinity(0, granted)
    return threads


def free_memory() -> int:
    """Bytes that this host, or the job's control group, can still give."""
    return min(
        [psutil.virtual_memory().available, *(int(n) for (n,) in _cgroup_limits("memory.max"))]
    )


def _cores(cpus: set[int]) -> int:
    """Hardware threads of one core count once: they share its vector units."""

    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if os.access(siblings, os.R_OK) else str(cpu)

    return len(set(map(core, cpus)))


def _cpu_quota() -> int:
    quotas = (math.ceil(int(time) / int(period)) for time, period in _cgroup_limits("cpu.max"))
    return min(quotas, default=1 << 20)


def _cgroup_limits(name: str) -> Iterator[list[str]]:
    """The fields of each limit set on this process's control group or on one above it."""
    with suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for folder in (Path(group), *Path(group).parents):
            path = CGROUPS / folder / name
            if path.exists() and (fields := path.read_text().split())[0] != "max":
                yield fields
