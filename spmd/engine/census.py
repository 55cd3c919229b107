"""The job's own machines, as the planner sees them. All ranks call these together."""

from spmd.comm.survey import known_links
from spmd.comm.world import MPI, World
from spmd.engine.facts import Facts
from spmd.engine.probe import Probe
from spmd.planning.cluster import Cluster, Host, Link, Rank, Speeds, as_measured, through_a_switch

USABLE = 0.95  # of free memory, since the system needs some for its buffers


def count_cluster(everyone: list[Facts]) -> Cluster:
    """With cores and memory as they are now, and nominal speeds."""
    firsts = sorted({facts.first_on_host for facts in everyone})
    hosts = []
    for first in firsts:
        own = [facts for facts in everyone if facts.first_on_host == first]
        # Forecasts include what the ranks have taken already.
        free = USABLE * min(facts.free_memory for facts in own)
        memory = min(free + sum(f.own_memory for f in own), USABLE * own[0].granted_memory)
        cores = min(len(set().union(*(facts.cores for facts in own))), own[0].cpu_quota)
        hosts.append(Host(own[0].host, memory, cores))
    ranks = [Rank(firsts.index(facts.first_on_host), facts.threads) for facts in everyone]
    return Cluster(hosts, ranks, through_a_switch([Link.rated()] * len(hosts)))


def measure_cluster(world: World, counted: Cluster, probe: Probe, afresh: bool = False) -> Cluster:
    own = counted.ranks[world.rank]
    before = sum(rank.threads for rank in counted.ranks[: world.rank] if rank.host == own.host)
    # Ranks beyond a host's cores would only slow the others, and are as fast as they.
    has_cores = not before or before + own.threads <= counted.hosts[own.host].cores
    found = probe.speeds(world, has_cores, afresh)
    speeds: list[Speeds | None] = world.collect(found if has_cores else None)
    measured = [
        rank._replace(speeds=each) for rank, each in zip(counted.ranks, speeds, strict=True) if each
    ]
    by_host = {rank.host: rank.speeds for rank in measured}
    ranks = [
        rank._replace(speeds=each or by_host[rank.host])
        for rank, each in zip(counted.ranks, speeds, strict=True)
    ]
    if len(counted.hosts) == 1:
        return Cluster(counted.hosts, ranks, counted.links)
    speakers = world.comm.Split(MPI.UNDEFINED if before else 0)
    links = world.share(None if before else known_links(speakers, afresh))
    return Cluster(counted.hosts, ranks, as_measured(links))
