"""Whether a multi-token head is loaded, where it runs, and what memory it takes."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd.io.outline import outline
from spmd.parallel.config import ParallelConfig
from spmd.parallel.shard import Shard
from spmd.planner import advice
from spmd.planner.cost_model import CostModel
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.topology.cluster_file import Machines, build_cluster
from support import jobs

DENSE, MOE = "qwen3.5-27b", "qwen3.5-35b-a3b"


@cache
def cost_model(shape):
    return CostModel(outline(str(jobs.HERE.parent / "shapes" / shape), "q4", None, None))


def planner(shape, machines, mtp="auto", plan="tensor", **workload):
    cluster, parallel = build_cluster([machines]), ParallelConfig(plan=plan)
    return Planner(cost_model(shape), cluster, parallel, Workload(mtp=mtp, **workload))


@settings(max_examples=12)
@given(
    st.sampled_from([DENSE, MOE]),
    st.builds(Machines, count=st.integers(1, 5), memory=st.sampled_from(["6G", "12G", "30G"])),
    st.sampled_from(["auto", "tensor", "pipeline"]),
    st.sampled_from(["split", "one"]),
)
def test_the_head_keeps_the_plan_and_is_counted(shape, machines, plan, placement):
    plain = planner(shape, machines, "never", plan).choose()
    forecast = planner(shape, machines, "always", plan, mtp_placement=placement).choose().forecast
    assert forecast.plan == plain.forecast.plan and not plain.forecast.mtp
    header, weights = cost_model(shape).header, forecast.ranks.weight_bytes
    added, (first, *_) = weights - plain.forecast.ranks.weight_bytes, forecast.plan.stages[-1].ranks
    own = sum(header.size(each) for each in header.mtp.tensors if each.layer is not None)
    assert added.sum() >= own and (placement == "split" or added[first] == added.sum())
    assert (forecast.kv_bytes(4096) > plain.forecast.kv_bytes(4096))[first]
    for rank in forecast.plan.ranks:
        shard = Shard(header, forecast.plan, rank)
        parts = shard.parts() + forecast.mtp.plan.parts(shard).added
        assert weights[rank] == sum(part.size(header) for part in parts)
    assert planner(shape, machines, "auto", plan).choose().fits == plain.fits


@pytest.mark.parametrize("shape", [DENSE, MOE])
def test_the_head_is_split_unless_links_are_slow(shape):
    mtp = planner(shape, Machines(count=4)).choose().forecast.mtp
    assert mtp.plan.is_split and mtp.syncs == 4 and 0 < mtp.plan.max_missed < 0.3
    mtp = planner(shape, Machines(count=4, latency_us=10_000)).choose().forecast.mtp
    assert not mtp.plan.is_split and mtp.syncs == 0


def test_auto_leaves_out_a_head_that_does_not_fit_or_pay():
    roomy = Machines(count=2, memory="30G")
    used = planner(DENSE, roomy, "never", context=4096).choose().forecast.memory(4096).max()
    tight = Machines(count=2, memory=f"{int(used / 2**20) + 20}M")
    choice = planner(DENSE, tight, context=4096).choose()
    assert choice.fits and not choice.forecast.mtp
    required = planner(DENSE, tight, "always", context=4096)
    assert not required.choose().fits
    assert "It would fit with --draft ngram." in advice.remedies(required, required.choose())
    assert planner(DENSE, roomy, context=4096).choose().forecast.mtp
    assert not planner(DENSE, roomy, sequences=64, requests=1000).choose().forecast.mtp
