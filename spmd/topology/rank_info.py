"""What a rank can find out about itself in a few milliseconds."""

import os
import platform
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import psutil

from spmd.distributed.messages import broadcast
from spmd.distributed.mpi import MPI
from spmd.distributed.world import World
from spmd.kernels.runtime import isa
from spmd.release import exact_release
from spmd.topology import host, limits
from spmd.topology.cluster import Gpu
from spmd.topology.devices import DeviceAssignment


class RankInfo(NamedTuple):
    host: str
    host_leader: int  # the first rank on its host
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


def gather_rank_info(
    world: World, threads: int, own: isa.InstructionSet, device: DeviceAssignment
) -> list[RankInfo]:
    """Returns every rank's info. All ranks call this together."""
    memory = psutil.Process().memory_info()
    info = RankInfo(
        host=world.host,
        host_leader=broadcast(world.neighbours, world.rank, int),
        versions=_versions(world.size > 1),
        cores=host.cores_of(host.granted_cpus()),
        machine_cores=len(host.cores_of(set(range(os.cpu_count() or 1)))),
        memory_nodes=len(host.memory_nodes(os.sched_getaffinity(0))),
        cpu_quota=limits.cpu_quota(),
        threads=1 if device.info and device.info.is_gpu else threads,
        kernels=own.name,
        best_kernels=isa.available()[0].name,
        arithmetic=device.backend.arithmetic,
        gpu=device.gpu,
        free_memory=limits.free_memory(),
        own_memory=memory.rss - memory.shared,
        granted_memory=limits.granted_memory(),
        swapped=psutil.swap_memory().used,
    )
    return world.collect(info, RankInfo)


def _versions(is_compared: bool) -> dict[str, str]:
    release = exact_release() if is_compared else version("spmd")
    library, numbers = MPI.get_vendor()
    return {
        "spmd": release,
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "NumPy": np.__version__,
        "MPI": f"{library} {'.'.join(map(str, numbers))}",
    }
