"""A rank's share of its host's cores and memory."""

import os
import re
from contextlib import suppress
from pathlib import Path

from spmd.distributed.messages import all_gather
from spmd.distributed.mpirun_process import Starter, find_starter, started_program
from spmd.distributed.world import World
from spmd.topology.limits import cpu_quota

NODES = Path("/sys/devices/system/node")
# The ways to ask mpirun for a binding, as its options or as its variables.
BINDING = re.compile(
    r"^--?(bind-to|cpu-list|cpu-set|cpus-per-|rankfile|rf$)|binding_policy|cpu_list"
    r"|(^|[:=])(pe=|pe-list=|rankfile)",
    re.IGNORECASE,
)
BINDERS = "taskset", "numactl", "hwloc-bind", "likwid-pin"

_granted: set[int] = set()


def granted_cpus() -> set[int]:
    """Returns the processors that this rank may use, even if it is bound to only some of them."""
    return set(_granted) or os.sched_getaffinity(0)


def _find_granted_cpus(world: World) -> set[int]:
    """Returns this rank's processors, or mpirun's if the rank has only Open MPI's default binding.

    A binding that the user chose is kept.
    """
    cpus, starter = os.sched_getaffinity(0), find_starter()
    # Only the ranks on mpirun's host can read its options.
    if world.any(bool(starter and _asks_for_binding(starter))) or not starter:
        return cpus
    with suppress(OSError):
        whole = os.sched_getaffinity(starter.process.pid)
        is_inherited = cpus == os.sched_getaffinity(starter.child.pid)
        # By default, Open MPI binds to one core, or to whole NUMA nodes.
        is_default = len(cores_of(cpus)) == 1 or any(node <= cpus for node in memory_nodes(whole))
        if is_inherited and is_default and started_program() not in BINDERS:
            return whole
    return cpus


def _asks_for_binding(starter: Starter) -> bool:
    variables = [f"{name}={value}" for name, value in os.environ.items() if "_MCA_" in name]
    return any(map(BINDING.search, starter.options + variables))


def claim_threads(world: World, wanted: int | None) -> int:
    """Picks a thread count, and binds this rank to enough cores for it."""
    global _granted
    _granted = granted = _find_granted_cpus(world)
    others = all_gather(world.neighbours, granted, set[int])
    sharers = sum(bool(granted & theirs) for theirs in others)
    fair = min(len(cores_of(granted)) // sharers, cpu_quota() // world.neighbours.size)
    threads, nodes = wanted or max(fair, 1), memory_nodes(granted)
    if len(nodes) > 1 and others == [granted] * sharers and sharers % len(nodes) == 0:
        # Its shard is then loaded into, and read from, the memory next to its cores.
        own = nodes[world.neighbours.rank * len(nodes) // sharers]
        os.sched_setaffinity(0, own if len(own) >= threads else granted)
    elif not (bound := os.sched_getaffinity(0)) <= granted or len(cores_of(bound)) < threads:
        os.sched_setaffinity(0, granted)
    return threads


def memory_nodes(cpus: set[int]) -> list[set[int]]:
    """Returns `cpus` grouped by NUMA node."""
    nodes = (
        {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} for node in NODES.glob("node[0-9]*")
    )
    return sorted((cpus & node for node in nodes if cpus & node), key=min)


def memory_use() -> tuple[int, int, int]:
    """Returns this process's peak and current resident bytes, and the host's total memory."""
    status = Path("/proc/self/status").read_text()  # `getrusage` may give the parent's peak
    peak, now = (int(status.partition(name)[2].split()[0]) << 10 for name in ("VmHWM:", "VmRSS:"))
    return peak, now, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cores_of(cpus: set[int]) -> frozenset[str]:
    """Returns the physical cores of `cpus`. A core's hardware threads share its vector units."""

    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if os.access(siblings, os.R_OK) else str(cpu)

    return frozenset(map(core, cpus))
