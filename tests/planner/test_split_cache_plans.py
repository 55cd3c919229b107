"""When the planner splits the KV cache by position."""

import json
from functools import cache

import pytest

from spmd.errors import UserError
from spmd.io.outline import outline
from spmd.parallel.config import ParallelConfig
from spmd.parallel.plan_file import read_plan, write_plan
from spmd.planner.cost_model import CostModel
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.topology.cluster_file import Machines, build_cluster
from support import jobs

LONG = 262144


@cache
def cost_model():
    """It has 2 KV heads."""
    return CostModel(
        outline(str(jobs.HERE.parent / "shapes" / "qwen3.5-35b-a3b"), "q4", None, None)
    )


def choose(context=None, hosts=None, **flags):
    cluster, parallel = (
        build_cluster([Machines(count=8, **hosts or {})]),
        {"plan": "tensor"} | flags,
    )
    return Planner(cost_model(), cluster, ParallelConfig(**parallel), Workload(context)).choose()


def size(choice):
    assert choice.fits
    return choice.forecast.plan.decode_context_parallel_size


def test_the_forecast_has_less_cache_and_more_syncs():
    copied, split = (choose(decode_context_parallel_size=n).forecast for n in (1, 4))
    assert (split.kv_bytes(LONG) == copied.kv_bytes(LONG) / 4).all()
    assert split.network_s > copied.network_s and split.prefill_s > copied.prefill_s
    assert (split.ranks.sent_bytes > copied.ranks.sent_bytes).all()


def test_it_is_split_only_as_far_as_memory_needs():
    fast = {"read_gb_s": 200}  # so that a split saves no time
    assert size(choose()) == size(choose(LONG, fast)) == 1
    copied = choose(LONG, fast).forecast
    for spared, expected in (0.3, 2), (0.6, 4):
        hosts = fast | {
            "memory": f"{(copied.memory(LONG) - spared * copied.kv_bytes(LONG)).max():.0f}"
        }
        assert size(choose(LONG, hosts)) == expected
        assert size(choose(LONG, hosts, plan="auto", stages=1)) > 1
        assert not choose(LONG, hosts, exact=True).fits
        assert not choose(LONG, hosts, decode_context_parallel_size=1).fits


def test_it_is_split_where_reading_a_long_context_takes_longer_than_the_syncs():
    hosts = {"read_gb_s": 4}
    assert size(choose(LONG, hosts)) > 1 == size(choose(1024, hosts)) == size(choose(None, hosts))


def test_a_saved_plan_records_it_only_if_it_is_used(tmp_path):
    path, spec = tmp_path / "plan.json", cost_model().header.spec
    plan = choose(decode_context_parallel_size=4).forecast.plan
    write_plan(path, plan, spec, 8)
    assert read_plan(ParallelConfig(plan=str(path)), spec, 8) == plan
    with pytest.raises(UserError, match="cannot be exact"):
        read_plan(ParallelConfig(plan=str(path), exact=True), spec, 8)
    write_plan(path, choose(decode_context_parallel_size=1).forecast.plan, spec, 8)
    assert set(json.loads(path.read_text())["plan"]) == {"stages", "exact", "whole_experts"}
    assert read_plan(ParallelConfig(plan=str(path)), spec, 8).decode_context_parallel_size == 1


@pytest.mark.parametrize(
    ("flags", "cause"), [({"exact": True}, "--exact"), ({"shares": "1" + ",0" * 7}, "from 1")]
)
def test_mistakes(flags, cause):
    with pytest.raises(UserError, match=cause):
        choose(decode_context_parallel_size=2, **flags)
