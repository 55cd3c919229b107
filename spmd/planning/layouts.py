"""The plans that a user can ask for by name."""

from collections.abc import Sequence

from spmd.io.model_file import Header
from spmd.io.spec import Mixture
from spmd.planning.experts import prefers_whole
from spmd.planning.plan import Plan, Stage
from spmd.planning.shard import divide
from spmd.planning.stages import block_loads, cut_stages


def lay_out(
    header: Header,
    shares: Sequence[float],
    stages: int = 1,
    context: int = 0,
    exact: bool = False,
    experts: str = "auto",
) -> Plan:
    """Neighbouring ranks make a stage. One stage is plain tensor parallelism."""
    groups = divide(len(shares), (1,) * min(stages, header.spec.blocks))
    weights = [tuple(shares[rank] for rank in group) for group in groups]
    cuts = cut_stages(block_loads(header, context), list(map(sum, weights)))
    found = tuple(
        Stage(blocks[0], blocks[-1], tuple(group), own)
        for blocks, group, own in zip(cuts, groups, weights, strict=True)
    )
    whole_experts = experts == "whole"
    if experts == "auto" and not exact:
        mixtures = {each.ffn for each in header.spec.layers if isinstance(each.ffn, Mixture)}
        whole_experts = any(prefers_whole(each, max(weights, key=len)) for each in mixtures)
    return Plan(found, exact, whole_experts)
