"""A rank's share of its host's cores and memory."""

import os
from contextlib import suppress
from pathlib import Path

from spmd.comm.environment import under_open_mpi
from spmd.comm.world import World
from spmd.engine.limits import cpu_quota

NODES = Path("/sys/devices/system/node")


def granted_cpus() -> set[int]:
    """Open MPI binds a rank to one core unasked. What the job was given, mpirun still has."""
    cpus = os.sched_getaffinity(0)
    if under_open_mpi():
        with suppress(OSError):
            return cpus | os.sched_getaffinity(os.getppid())
    return cpus


def claim_threads(world: World, wanted: int | None) -> int:
    """Picks a thread count, and binds this rank to enough cores for it."""
    granted = granted_cpus()
    others = world.neighbours.allgather(granted)
    sharers = sum(bool(granted & theirs) for theirs in others)
    fair = min(len(cores_of(granted)) // sharers, cpu_quota() // world.neighbours.size)
    threads, nodes = wanted or max(fair, 1), memory_nodes(granted)
    if len(nodes) > 1 and others == [granted] * sharers and sharers % len(nodes) == 0:
        # Its shard is then loaded into, and read from, the memory next to its cores.
        own = nodes[world.neighbours.rank * len(nodes) // sharers]
        os.sched_setaffinity(0, own if len(own) >= threads else granted)
    elif len(cores_of(os.sched_getaffinity(0))) < threads:
        os.sched_setaffinity(0, granted)
    return threads


def memory_nodes(cpus: set[int]) -> list[set[int]]:
    """The processors of each NUMA node that has any of them."""
    nodes = (
        {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} for node in NODES.glob("node[0-9]*")
    )
    return sorted((cpus & node for node in nodes if cpus & node), key=min)


def memory_use() -> tuple[int, int, int]:
    """In bytes: this process's peak, what it has now, and all that the host has."""
    status = Path("/proc/self/status").read_text()  # `getrusage` may give the parent's peak
    peak, now = (int(status.partition(name)[2].split()[0]) << 10 for name in ("VmHWM:", "VmRSS:"))
    return peak, now, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cores_of(cpus: set[int]) -> frozenset[str]:
    """Hardware threads of one core count once: they share its vector units."""

    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if os.access(siblings, os.R_OK) else str(cpu)

    return frozenset(map(core, cpus))
