"""What a rank can find out about itself in a few milliseconds."""

import os
import platform
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import psutil

from spmd.comm.messages import broadcast
from spmd.comm.mpi import MPI
from spmd.comm.world import World
from spmd.engine import host, limits
from spmd.engine.devices import Seat
from spmd.engine.release import exact_release
from spmd.kernels.cpu import isa
from spmd.planning.cluster import Gpu


class Facts(NamedTuple):
    host: str
    first_on_host: int  # a rank
    versions: dict[str, str]
    cores: frozenset[str]  # that it may use
    machine_cores: int
    memory_nodes: int  # that its threads are spread over
    cpu_quota: int
    threads: int
    kernels: str
    best_kernels: str
    arithmetic: str
    gpu: Gpu | None
    free_memory: int
    own_memory: int
    granted_memory: float
    swapped: int


def gather_facts(world: World, threads: int, own: isa.InstructionSet, seat: Seat) -> list[Facts]:
    """All ranks call this together."""
    memory = psutil.Process().memory_info()
    facts = Facts(
        host=world.host,
        first_on_host=broadcast(world.neighbours, world.rank, int),
        versions=_versions(world.size > 1),
        cores=host.cores_of(host.granted_cpus()),
        machine_cores=len(host.cores_of(set(range(os.cpu_count() or 1)))),
        memory_nodes=len(host.memory_nodes(os.sched_getaffinity(0))),
        cpu_quota=limits.cpu_quota(),
        threads=1 if seat.info and seat.info.is_gpu else threads,
        kernels=own.name,
        best_kernels=isa.available()[0].name,
        arithmetic=seat.backend.arithmetic,
        gpu=seat.gpu,
        free_memory=limits.free_memory(),
        own_memory=memory.rss - memory.shared,
        granted_memory=limits.granted_memory(),
        swapped=psutil.swap_memory().used,
    )
    return world.collect(facts, Facts)


def _versions(is_compared: bool) -> dict[str, str]:
    release = exact_release() if is_compared else version("spmd")
    library, numbers = MPI.get_vendor()
    return {
        "spmd": release,
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "NumPy": np.__version__,
        "MPI": f"{library} {'.'.join(map(str, numbers))}",
    }
