"""Data parallelism: replicas of a model on groups of ranks, for jobs that have many requests."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from spmd.errors import UserError
from spmd.parallel.mtp import MtpPlan
from spmd.parallel.plan import Plan
from spmd.planner import advice
from spmd.planner.layouts import even_groups
from spmd.planner.search import AMPLE_CONTEXT, PlanChoice, Planner
from spmd.topology.cluster import Cluster

MIN_SPEEDUP = 1.05  # that replicas must bring


class Decision(NamedTuple):
    plans: list[Plan]  # of each replica
    replica_ranks: list[Sequence[int]]  # idle ones too
    context: int
    cache_tokens: int
    sequences: int  # the most at once
    remarks: list[str]
    mtp_plans: list[MtpPlan | None]  # of each replica

    @property
    def leaders(self) -> list[int]:
        return [ranks[0] for ranks in self.replica_ranks]

    def replica_of(self, rank: int) -> int:
        return next(n for n, ranks in enumerate(self.replica_ranks) if rank in ranks)


class _Replica(NamedTuple):
    ranks: Sequence[int]
    planner: Planner
    choice: PlanChoice


def decide(planner: Planner, wanted: int | None) -> Decision:
    """Returns the plans and the cache size of a job. With `wanted` None, picks the fastest."""
    ranks, parallel = range(len(planner.cluster.ranks)), planner.parallel
    if wanted and wanted > 1:
        if wanted > len(ranks):
            raise UserError(f"--replicas {wanted} needs as many ranks, and there are {len(ranks)}")
        if parallel.shares or parallel.plan_file:
            raise UserError("--shares and a saved plan are for one copy, so leave out --replicas")
        replicas = [_plan_replica(planner, group, wanted) for group in even_groups(ranks, wanted)]
    else:
        replicas = [_Replica(ranks, planner, planner.choose())]
    for _, own, choice in replicas:
        if not choice.fits:
            fewer = ["It may fit with fewer --replicas."] * (len(replicas) > 1)
            raise UserError(advice.refusal(choice, [*fewer, *advice.remedies(own, choice)]))
    if not wanted and parallel.named_plan == "auto" and not (parallel.shares or parallel.stages):
        replicas = _by_hosts(replicas[0])
    return _join(planner, replicas)


def _by_hosts(single: _Replica) -> list[_Replica]:
    """Returns the most replicas that fit, if they pay. A host is never split between them."""
    cluster, requests = single.planner.cluster, single.planner.workload.requests
    hosts, context = len(cluster.hosts), min(single.choice.context, AMPLE_CONTEXT)
    for count in dict.fromkeys(min(hosts // size, requests) for size in (1, 2, 3, 4, 8, 16, 32)):
        if count < 2:
            break
        replicas = []
        for group in even_groups(range(hosts), count):
            ranks = [n for n, rank in enumerate(cluster.ranks) if rank.host in group]
            replicas.append(_plan_replica(single.planner, ranks, count))
            if not replicas[-1].choice.fits or replicas[-1].choice.context < context:
                break
        else:
            return (
                replicas
                if _throughput(replicas) > MIN_SPEEDUP * _throughput([single])
                else [single]
            )
    return [single]


def _throughput(replicas: list[_Replica]) -> float:
    return sum(1 / choice.forecast.seconds(own.workload) for _, own, choice in replicas)


def _plan_replica(whole: Planner, ranks: Sequence[int], count: int) -> _Replica:
    """Plans one of `count` replicas. Those on one host divide it by their ranks there."""
    cluster, own = whole.cluster, Counter(whole.cluster.ranks[rank].host for rank in ranks)
    everyone, places = Counter(rank.host for rank in cluster.ranks), list(own)
    hosts = [
        host._replace(memory=host.memory * part, cores=math.ceil(host.cores * part))
        for host, part in ((cluster.hosts[n], own[n] / everyone[n]) for n in places)
    ]
    members = [cluster.ranks[n]._replace(host=places.index(cluster.ranks[n].host)) for n in ranks]
    smaller = Cluster(hosts, members, cluster.links[np.ix_(places, places)])
    workload = whole.workload._replace(requests=-(-whole.workload.requests // count))
    planner = Planner(whole.cost_model, smaller, whole.parallel, workload)
    return _Replica(ranks, planner, planner.choose())


def _join(planner: Planner, replicas: list[_Replica]) -> Decision:
    workload, plans = planner.workload, []
    for ranks, _, (forecast, _) in replicas:
        stages = tuple(
            msgspec.structs.replace(stage, ranks=tuple(ranks[n] for n in stage.ranks))
            for stage in forecast.plan.stages
        )
        plans.append(msgspec.structs.replace(forecast.plan, stages=stages))
    tokens = min(replica.choice.context for replica in replicas)
    context = min(workload.context or planner.header.spec.default_context, tokens)
    if not workload.cache_tokens:
        room = min(replica.choice.forecast.longest_context for replica in replicas)
        tokens = workload.default_cache_tokens(tokens, room, planner.is_recurrent)
    tightest = min(replicas, key=lambda replica: replica.choice.context)
    remarks = list(advice.remarks(tightest.planner, tightest.choice, tightest.ranks))
    sequences = workload.sequences
    if planner.is_recurrent:
        sequences = workload.state_pool(tokens, planner.header.spec.context).sequences
    if sequences < (workload.sequences if workload.is_server else workload.concurrency):
        remarks.append(f"Memory holds the state of {sequences} sequences, so others will wait.")
    replica_ranks = [replica.ranks for replica in replicas]
    heads = [replica.choice.forecast.mtp for replica in replicas]
    mtp_plans = [head.plan if head else None for head in heads]
    return Decision(plans, replica_ranks, context, tokens, sequences, remarks, mtp_plans)
