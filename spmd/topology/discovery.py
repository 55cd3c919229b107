"""Discovers the job's own hosts, devices and links, and describes them to the planner."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spmd.config import RankSettings
from spmd.distributed.mpi import MPI, split
from spmd.distributed.world import World
from spmd.errors import UserError
from spmd.io.cache_folder import cache_folder
from spmd.io.header import Header
from spmd.kernels.cpu.backend import CpuBackend
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.topology import host
from spmd.topology.cluster import Cluster, Host, Rank, Speeds, through_a_switch
from spmd.topology.devices import DeviceAssignment, assign_device
from spmd.topology.link_survey import known_links
from spmd.topology.links import Link, Links
from spmd.topology.probe import Probe, ProbeWeights
from spmd.topology.rank_info import RankInfo, gather_rank_info

USABLE = 0.95  # of free memory, since the system needs some for its buffers


class Topology:
    """All ranks make it together, and call its methods together."""

    def __init__(
        self, world: World, settings: RankSettings, exact: bool = False, traces: bool = False
    ) -> None:
        self._links: Links | None = None  # between hosts, once they are measured
        self._world, self.threads = world, host.claim_threads(world, settings.threads)
        with world.together():
            self.compiler = Compiler(_instruction_set(settings.kernels), cache_folder("kernels"))
            requested = settings.device_of(world.rank, world.size)
        self._cpu, self._is_auto = CpuBackend(self.compiler, self.threads), requested == "auto"
        if exact and self._is_auto:
            requested = "cpu"  # only CPUs give the same bits on every host
        self._use_device(assign_device(world, requested, self._cpu, traces))

    def _use_device(self, device: DeviceAssignment) -> None:
        self.device = device
        self.rank_infos = gather_rank_info(self._world, self.threads, self.compiler.isa, device)
        self.cluster = _nominal_cluster(self.rank_infos)

    @property
    def has_optional_gpu(self) -> bool:
        """Whether this rank has a GPU that `auto` chose, and that the user did not ask for."""
        return self._is_auto and bool(self.device.gpu)

    def give_up_optional_gpus(self, reason: str) -> None:
        cpu = DeviceAssignment(self._cpu, remark=f"uses the CPU, since {reason}")
        self._use_device(cpu if self.has_optional_gpu else self.device)

    def measure(self, header: Header | None, afresh: bool = False) -> None:
        """Puts measured speeds in `cluster`, using weights like those of `header`, if any."""
        ranks = self._measure_ranks(header, afresh)
        self.cluster = Cluster(self.cluster.hosts, ranks, self._measure_links(afresh))

    def measured_links(self, ranks: Sequence[int]) -> Links | None:
        """Returns the links between these ranks, if `measure` has covered all of them."""
        hosts = [self.cluster.ranks[rank].host for rank in ranks]
        return self._links.between(hosts) if self._links and len(set(hosts)) == len(hosts) else None

    def _measure_ranks(self, header: Header | None, afresh: bool) -> list[Rank]:
        world, cluster = self._world, self.cluster
        own = cluster.ranks[world.rank]
        # A rank beyond its host's cores would only slow the others, so it copies a similar rank.
        similar = next(n for n, rank in enumerate(cluster.ranks) if rank.is_like(own))
        takes_part = similar == world.rank or not cluster.oversubscribed[world.rank]
        memory = cluster.hosts[own.host].memory / world.neighbours.size
        weights = ProbeWeights.like(header, world.size, memory)
        speeds = Probe(self.device.backend, self.threads, weights).speeds(world, takes_part, afresh)
        speeds = world.collect(speeds, Speeds | None)[world.rank if takes_part else similar]
        return world.collect(own._replace(speeds=speeds or own.speeds), Rank)

    def _measure_links(self, afresh: bool) -> NDArray[np.float64]:
        if len(self.cluster.hosts) == 1:
            return self.cluster.links
        world = self._world
        is_leader = self.rank_infos[world.rank].host_leader == world.rank
        leaders = split(world.comm, 0 if is_leader else MPI.UNDEFINED)
        links = world.share(known_links(leaders, afresh) if is_leader else None, Links)
        self._links = links
        return links.as_array()


def _instruction_set(name: str | None) -> isa.InstructionSet:
    usable = {each.name: each for each in isa.available()}
    if name and name not in usable:
        raise UserError(f"this processor cannot run --kernels {name}; use {' or '.join(usable)}")
    return usable[name] if name else isa.available()[0]


def _nominal_cluster(rank_infos: list[RankInfo]) -> Cluster:
    """Returns the job's hosts and ranks, with default speeds in place of measured ones."""
    leaders = sorted({info.host_leader for info in rank_infos})
    hosts = [_host([info for info in rank_infos if info.host_leader == n]) for n in leaders]
    ranks = []
    for info in rank_infos:
        index = leaders.index(info.host_leader)
        ranks.append(Rank(index, info.threads, gpu=info.gpu, arithmetic=info.arithmetic))
    return Cluster(hosts, ranks, through_a_switch([Link.rated()] * len(hosts)))


def _host(ranks: list[RankInfo]) -> Host:
    leader = ranks[0]
    # The planner's forecasts include the memory that the ranks have taken already.
    taken = sum(info.own_memory for info in ranks)
    free = USABLE * min(info.free_memory for info in ranks) + taken
    cores = len(set().union(*(info.cores for info in ranks)))
    return Host(
        leader.host, min(free, USABLE * leader.granted_memory), min(cores, leader.cpu_quota)
    )
