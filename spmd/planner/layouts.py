"""From groups of ranks and their shares to a plan."""

from collections.abc import Sequence

from spmd.parallel.plan import Plan, Stage
from spmd.parallel.shard import divide
from spmd.planner.experts import prefers_whole
from spmd.planner.stages import SublayerBytes, cut_stages


def even_groups(ranks: Sequence[int], stages: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(ranks[n] for n in own) for own in divide(len(ranks), (1,) * stages))


def lay_out(
    loads: SublayerBytes,
    groups: Sequence[tuple[int, ...]],
    shares: Sequence[float],
    exact: bool = False,
    experts: str = "auto",
    dcp_size: int = 1,
) -> Plan:
    """Each group of ranks becomes a stage. `shares` has one for every rank of the job."""
    weights = [tuple(shares[rank] for rank in group) for group in groups]
    cuts = cut_stages(loads, list(map(sum, weights)))
    stages = tuple(
        Stage(sublayers[0], sublayers[-1], group, own)
        for sublayers, group, own in zip(cuts, groups, weights, strict=True)
    )
    whole_experts = experts == "whole"
    if experts == "auto" and not exact:
        widest = max(weights, key=len)
        whole_experts = any(prefers_whole(each, widest) for each in loads.expert_shapes)
    return Plan(stages, exact, whole_experts, dcp_size)
