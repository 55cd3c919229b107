"""The job's own machines, as the planner sees them. All ranks take the census together."""

import logging

from spmd.comm.survey import known_links
from spmd.comm.world import MPI, World
from spmd.engine import host
from spmd.engine.facts import Facts, gather_facts
from spmd.engine.findings import cheap_findings
from spmd.engine.probe import Probe, Sample
from spmd.engine.settings import RankSettings
from spmd.io.cache_folder import cache_folder
from spmd.io.errors import UserError
from spmd.io.model_file import Header
from spmd.kernels.cpu import isa
from spmd.kernels.cpu.compiler import Compiler
from spmd.planning.cluster import Cluster, Host, Link, Rank, as_measured, through_a_switch

log = logging.getLogger(__name__)
USABLE = 0.95  # of free memory, since the system needs some for its buffers


class Census:
    def __init__(self, world: World, settings: RankSettings) -> None:
        self._world, self.threads = world, host.claim_threads(world, settings.threads)
        with world.together():
            self.compiler = Compiler(_instruction_set(settings.kernels), cache_folder("kernels"))
        self.everyone = gather_facts(world, self.threads, self.compiler.isa)
        self.cluster = _count(self.everyone)  # with nominal speeds, until they are measured
        self.findings = cheap_findings(self.everyone, self.cluster)

    def heed_findings(self) -> None:
        with self._world.together():
            for finding in self.findings:
                if finding.level == "error":
                    raise UserError(str(finding))
                if finding.level == "warning" and self._world.is_root:
                    log.warning("Warning: %s.", finding)

    def measure(self, header: Header | None, afresh: bool = False) -> None:
        """On weights like the model's, if there is one."""
        world, (hosts, ranks) = self._world, (self.cluster.hosts, self.cluster.ranks)
        own = ranks[world.rank]
        before = sum(rank.threads for rank in ranks[: world.rank] if rank.host == own.host)
        # Ranks beyond a host's cores would only slow the others, and are as fast as they.
        has_cores = not before or before + own.threads <= hosts[own.host].cores
        sample = Sample.like(header, world.size, hosts[own.host].memory / world.neighbours.size)
        speeds = Probe(self.compiler, self.threads, sample).speeds(world, has_cores, afresh)
        found = list(zip(ranks, world.collect(speeds if has_cores else None), strict=True))
        by_host = {rank.host: speeds for rank, speeds in found if speeds}
        ranks = [rank._replace(speeds=speeds or by_host[rank.host]) for rank, speeds in found]
        links = self.cluster.links
        if len(hosts) > 1:
            speakers = world.comm.Split(MPI.UNDEFINED if before else 0)
            links = as_measured(world.share(None if before else known_links(speakers, afresh)))
        self.cluster = Cluster(hosts, ranks, links)


def _instruction_set(name: str | None) -> isa.InstructionSet:
    usable = {each.name: each for each in isa.available()}
    if name and name not in usable:
        raise UserError(f"this processor cannot run --kernels {name}; use {' or '.join(usable)}")
    return usable[name] if name else isa.available()[0]


def _count(everyone: list[Facts]) -> Cluster:
    firsts = sorted({facts.first_on_host for facts in everyone})
    hosts = []
    for first in firsts:
        own = [facts for facts in everyone if facts.first_on_host == first]
        # Forecasts include what the ranks have taken already.
        free = USABLE * min(f.free_memory for f in own) + sum(f.own_memory for f in own)
        cores = min(len(set().union(*(facts.cores for facts in own))), own[0].cpu_quota)
        hosts.append(Host(own[0].host, min(free, USABLE * own[0].granted_memory), cores))
    ranks = [Rank(firsts.index(facts.first_on_host), facts.threads) for facts in everyone]
    return Cluster(hosts, ranks, through_a_switch([Link.rated()] * len(hosts)))
