"""Several copies of a model on groups of ranks, for jobs that have many requests."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from spmd.errors import UserError
from spmd.parallel.plan import Plan
from spmd.planner import advice
from spmd.planner.layouts import even_groups
from spmd.planner.search import AMPLE_CONTEXT, PlanChoice, Planner
from spmd.topology.cluster import Cluster

GAIN = 1.05  # that copies must bring


class Decision(NamedTuple):
    plans: list[Plan]  # of each copy
    crews: list[Sequence[int]]  # the ranks of each, idle ones too
    context: int
    cache_tokens: int
    remarks: list[str]

    @property
    def leaders(self) -> list[int]:
        return [crew[0] for crew in self.crews]

    def copy_of(self, rank: int) -> int:
        return next(n for n, crew in enumerate(self.crews) if rank in crew)


class _Copy(NamedTuple):
    ranks: Sequence[int]
    planner: Planner
    choice: PlanChoice


def decide(planner: Planner, replicas: int | None) -> Decision:
    """`replicas` is None for as many as are fastest."""
    ranks, parallel = range(len(planner.cluster.ranks)), planner.parallel
    if replicas and replicas > 1:
        if replicas > len(ranks):
            raise UserError(
                f"--replicas {replicas} needs as many ranks, and there are {len(ranks)}"
            )
        if parallel.shares or parallel.plan_file:
            raise UserError("--shares and a saved plan are for one copy, so leave out --replicas")
        copies = [_copy(planner, group, replicas) for group in even_groups(ranks, replicas)]
    else:
        copies = [_Copy(ranks, planner, planner.choose())]
    for _, own, choice in copies:
        if not choice.fits:
            fewer = ["It may fit with fewer --replicas."] * (len(copies) > 1)
            raise UserError(advice.refusal(choice, [*fewer, *advice.remedies(own, choice)]))
    if not replicas and parallel.named_plan == "auto" and not (parallel.shares or parallel.stages):
        copies = _by_hosts(copies[0])
    return _join(planner, copies)


def _by_hosts(single: _Copy) -> list[_Copy]:
    """The most copies that fit, if they pay. Within a host sync is cheap, and they would not."""
    cluster, requests = single.planner.cluster, single.planner.workload.requests
    hosts, context = len(cluster.hosts), min(single.choice.context, AMPLE_CONTEXT)
    for count in dict.fromkeys(min(hosts // size, requests) for size in (1, 2, 3, 4, 8, 16, 32)):
        if count < 2:
            break
        copies = []
        for group in even_groups(range(hosts), count):
            ranks = [n for n, rank in enumerate(cluster.ranks) if rank.host in group]
            copies.append(_copy(single.planner, ranks, count))
            if not copies[-1].choice.fits or copies[-1].choice.context < context:
                break
        else:
            return copies if _rate(copies) > GAIN * _rate([single]) else [single]
    return [single]


def _rate(copies: list[_Copy]) -> float:
    return sum(1 / choice.forecast.seconds(own.workload) for _, own, choice in copies)


def _copy(whole: Planner, ranks: Sequence[int], copies: int) -> _Copy:
    """Copies that share a host share its memory and cores, by their ranks there."""
    cluster, own = whole.cluster, Counter(whole.cluster.ranks[rank].host for rank in ranks)
    everyone, places = Counter(rank.host for rank in cluster.ranks), list(own)
    hosts = [
        host._replace(memory=host.memory * part, cores=math.ceil(host.cores * part))
        for host, part in ((cluster.hosts[n], own[n] / everyone[n]) for n in places)
    ]
    members = [cluster.ranks[n]._replace(host=places.index(cluster.ranks[n].host)) for n in ranks]
    smaller = Cluster(hosts, members, cluster.links[np.ix_(places, places)])
    workload = whole.workload._replace(requests=-(-whole.workload.requests // copies))
    planner = Planner(whole.cost_model, smaller, whole.parallel, workload)
    return _Copy(ranks, planner, planner.choose())


def _join(planner: Planner, copies: list[_Copy]) -> Decision:
    workload, plans = planner.workload, []
    for ranks, _, (forecast, _) in copies:
        stages = tuple(
            msgspec.structs.replace(stage, ranks=tuple(ranks[n] for n in stage.ranks))
            for stage in forecast.plan.stages
        )
        plans.append(msgspec.structs.replace(forecast.plan, stages=stages))
    tokens = min(copy.choice.context for copy in copies)
    context = min(workload.context or planner.header.spec.default_context, tokens)
    if not workload.cache_tokens:
        room = min(copy.choice.forecast.longest_context for copy in copies)
        tokens = workload.default_cache_tokens(tokens, room)
    tightest = min(copies, key=lambda copy: copy.choice.context)
    remarks = list(advice.remarks(tightest.planner, tightest.choice, tightest.ranks))
    return Decision(plans, [copy.ranks for copy in copies], context, tokens, remarks)
