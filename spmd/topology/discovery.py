"""The job's own machines, as the planner sees them. All ranks take the census together."""

import logging

from spmd.config import RankSettings
from spmd.distributed.mpi import MPI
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
from spmd.topology.link_costs import Link, as_measured
from spmd.topology.link_survey import known_links
from spmd.topology.links import Links
from spmd.topology.probe import Probe, ProbeWeights
from spmd.topology.rank_info import RankInfo, gather_rank_info

log = logging.getLogger(__name__)
USABLE = 0.95  # of free memory, since the system needs some for its buffers


class Topology:
    def __init__(
        self, world: World, settings: RankSettings, exact: bool = False, traces: bool = False
    ) -> None:
        self._world, self.threads = world, host.claim_threads(world, settings.threads)
        with world.together():
            self.compiler = Compiler(_instruction_set(settings.kernels), cache_folder("kernels"))
            wish = settings.device_of(world.rank, world.size)
        self._cpu, self._is_free = CpuBackend(self.compiler, self.threads), wish == "auto"
        # Only CPUs give the same bits on every host.
        self._count(
            assign_device(world, "cpu" if exact and self._is_free else wish, self._cpu, traces)
        )

    def _count(self, device: DeviceAssignment) -> None:
        self.device = device
        self.everyone = gather_rank_info(self._world, self.threads, self.compiler.isa, device)
        self.cluster = _count(self.everyone)  # with nominal speeds, until they are measured

    @property
    def has_optional_gpu(self) -> bool:
        """Whether this rank has a GPU that `auto` chose, and that the user did not ask for."""
        return self._is_free and bool(self.device.gpu)

    def give_up_optional_gpus(self) -> None:
        remark = f"uses the CPU, since the model does not fit {self.device.backend.name}"
        cpu = DeviceAssignment(self._cpu, remark=remark)
        self._count(cpu if self.has_optional_gpu else self.device)

    def measure(self, header: Header | None, afresh: bool = False, is_frugal: bool = False) -> None:
        """On weights like the model's, if there is one."""
        world, (hosts, ranks) = self._world, (self.cluster.hosts, self.cluster.ranks)
        own = ranks[world.rank]
        is_first = not any(rank.host == own.host for rank in ranks[: world.rank])
        # Ranks beyond a host's cores would only slow the others, and are as fast as their like.
        model = next(n for n, rank in enumerate(ranks) if rank.is_like(own))
        takes_part = model == world.rank or not self.cluster.surplus[world.rank]
        sample = ProbeWeights.like(
            header, world.size, hosts[own.host].memory / world.neighbours.size
        )
        speeds = Probe(self.device.backend, self.threads, sample).speeds(world, takes_part, afresh)
        speeds = world.collect(speeds, Speeds | None)[world.rank if takes_part else model]
        ranks = world.collect(own._replace(speeds=speeds or own.speeds), Rank)
        links = self.cluster.links
        if len(hosts) > 1:
            speakers = world.comm.Split(0 if is_first else MPI.UNDEFINED)
            links = as_measured(
                world.share(known_links(speakers, afresh, is_frugal) if is_first else None, Links)
            )
        self.cluster = Cluster(hosts, ranks, links)


def _instruction_set(name: str | None) -> isa.InstructionSet:
    usable = {each.name: each for each in isa.available()}
    if name and name not in usable:
        raise UserError(f"this processor cannot run --kernels {name}; use {' or '.join(usable)}")
    return usable[name] if name else isa.available()[0]


def _count(everyone: list[RankInfo]) -> Cluster:
    firsts = sorted({facts.first_on_host for facts in everyone})
    hosts = []
    for first in firsts:
        own = [facts for facts in everyone if facts.first_on_host == first]
        # Forecasts include what the ranks have taken already.
        free = USABLE * min(f.free_memory for f in own) + sum(f.own_memory for f in own)
        cores = min(len(set().union(*(facts.cores for facts in own))), own[0].cpu_quota)
        hosts.append(Host(own[0].host, min(free, USABLE * own[0].granted_memory), cores))
    ranks = [
        Rank(firsts.index(f.first_on_host), f.threads, gpu=f.gpu, arithmetic=f.arithmetic)
        for f in everyone
    ]
    return Cluster(hosts, ranks, through_a_switch([Link.rated()] * len(hosts)))
