import json
import math
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from spmd.io.outline import outline
from spmd.parallel.builder import build_program
from spmd.parallel.config import ParallelConfig
from spmd.parallel.shard import Shard
from spmd.planner import advice
from spmd.planner.cost_model import CostModel
from spmd.planner.search import TIE, Planner
from spmd.planner.workload import Workload
from spmd.topology.cluster import Cluster, Host, Rank, Speeds, through_a_switch
from spmd.topology.cluster_file import Machines, build_cluster
from spmd.topology.links import Link
from support import jobs

SHAPES = jobs.HERE.parent / "shapes"


@cache
def cost_model(shape, quant=None):
    return CostModel(outline(str(SHAPES / shape), quant, None, None))


def planner(shape, *kinds, quant=None, context=None, **parallel):
    cluster = kinds[0] if isinstance(kinds[0], Cluster) else build_cluster(list(kinds))
    return Planner(cost_model(shape, quant), cluster, ParallelConfig(**parallel), Workload(context))


machines = st.builds(
    Machines,
    count=st.sampled_from([1, 1, 2, 3, 7]),
    memory=st.sampled_from(["1G", "3G", "8G", "30G"]),
    read_gb_s=st.sampled_from([4, 15, 60]),
    link=st.sampled_from(["100mbit", "1gbit", "10gbit"]),
)


@settings(max_examples=25)
@given(
    st.sampled_from(sorted(each.name for each in SHAPES.iterdir())),
    st.lists(machines, min_size=1, max_size=3),
    st.sampled_from(["auto", "auto", "tensor", "pipeline"]),
    st.sampled_from([None, 3000]),
    st.booleans(),
)
def test_a_plan_covers_the_model_once_and_respects_memory(shape, kinds, plan, context, exact):
    """Sizes are counted again here from each rank's whole Program, without the cost model."""
    asked = planner(shape, *kinds, plan=plan, context=context, exact=exact)
    header, choice = asked.header, asked.choose()
    forecast, spec = choice.forecast, header.spec
    assert [b for stage in forecast.plan.stages for b in stage.sublayers] == list(
        range(spec.sublayer_count)
    )
    assert len(set(forecast.plan.ranks)) == len(forecast.plan.ranks)
    assert plan == "auto" or len(forecast.plan.ranks) == len(asked.cluster.ranks)
    values = {}
    for rank in forecast.plan.ranks:
        shard = Shard(header, forecast.plan, rank)
        weights = sum(part.size(header) for part in shard.parts())
        kv = sum(each.bytes_per_token * each.shard.fraction for each in build_program(shard).caches)
        assert weights == forecast.ranks.weight_bytes[rank]
        assert math.isclose(
            kv, sum(each[rank] for each in forecast.ranks.kv_bytes_per_token.values())
        )
        held = weights + forecast.kv_bytes(choice.context)[rank]
        assert not choice.fits or held < asked.cluster.hosts[rank].memory
        for part in shard.parts():
            if any(part[1:]) and part.tensor.columns and part.tensor.rows.group == 1:
                values[part.tensor] = values.get(part.tensor, 0) + math.prod(part.shape)
    for tensor, count in values.items():
        assert count == tensor.stacked * tensor.rows.length * tensor.columns.length


def test_a_pipeline_of_unequal_layers_has_equal_memory():
    for context in (None, 512, 4096, 20000):
        two = Machines(count=2, memory="24G")
        choice = planner("nemotron-51b", two, quant="q5", plan="pipeline", context=context).choose()
        memory = choice.forecast.memory(choice.context)
        assert choice.fits and memory.max() < 1.03 * memory.min()


def test_a_quantised_source_is_told_where_a_smaller_quant_comes_from():
    plain = planner("qwen3-8b", Machines(memory="6G"), quant="q8_0")
    header = structs.replace(plain.header, quant="as stored")
    kept = Planner(header, plain.cluster, plain.parallel, plain.workload)
    remedy = "It would fit with --quant q5, from the unquantised model."
    assert remedy in advice.remedies(kept, kept.choose())


def test_small_boards_get_a_long_context_that_fits():
    boards = planner("llama-3.1-8b", Machines(count=8, memory="2G"))
    choice = boards.choose()
    assert choice.fits and 32768 <= choice.context < 131072
    assert f"Context cut from 131072 to {choice.context}" in next(advice.remarks(boards, choice))


@pytest.mark.parametrize(
    ("memory", "options", "remedy"),
    [
        ("4G", {}, "on 2 such hosts"),
        ("6G", {"quant": "q8_0"}, "--quant q5"),
        ("6G", {"context": 40000}, "--context 7168"),
    ],
)
def test_a_refusal_says_what_would_fit(memory, options, remedy):
    small = planner("qwen3-8b", Machines(memory=memory), **options)
    choice = small.choose()
    message = advice.refusal(choice, advice.remedies(small, choice))
    assert not choice.fits and "MB short" in message and remedy in message, message


def test_shares_follow_speed_until_memory_runs_out():
    def weights(memory):
        kinds = Machines(read_gb_s=30, memory=memory), Machines(read_gb_s=15)
        choice = planner("qwen3-8b", *kinds, context=1024).choose()
        assert choice.fits
        return choice.forecast.ranks.weight_bytes

    assert np.divide(*weights("16G")) == pytest.approx(2, rel=0.05)
    assert 2.4e9 < weights("3G")[0] < 2.9e9


def test_a_gpu_takes_what_its_memory_holds_and_spares_the_hosts():
    card = Machines("card", memory="1G", gpu_memory="3G", read_gb_s=300, int8_gop_s=9000)
    choice = planner("qwen3-8b", card, Machines(memory="8G"), context=1024).choose()
    assert choice.fits and 2.4e9 < choice.forecast.ranks.weight_bytes[0] < 3.2e9
    alone = planner("qwen3-8b", card).choose()
    assert not alone.fits and "card's GPU needs" in advice.bottleneck(alone)


def test_a_rank_that_would_slow_the_others_is_left_idle():
    kinds = Machines(link="10mbit"), Machines(count=3)
    mixed = planner("qwen3-8b", *kinds)
    choice = mixed.choose()
    assert choice.forecast.plan.ranks == [1, 2, 3]
    assert "Rank 0 is left idle" in next(advice.remarks(mixed, choice))


def test_ranks_beyond_a_hosts_cores_are_left_idle():
    crowded = Cluster([Host("a", 1e11, 2)], [Rank(0, 1)] * 8, through_a_switch([Link.rated()]))
    assert planner("qwen3-8b", crowded).choose().forecast.plan.ranks == [0, 1]


def test_noise_in_speeds_and_memory_changes_no_plan():
    rng, found = np.random.default_rng(0), set()
    for _ in range(5):
        hosts = [Host(str(n), 3e9 * rng.uniform(0.99, 1), 1) for n in range(4)]
        ranks = [Rank(n, 1, Speeds(15e9 * rng.uniform(0.9, 1))) for n in range(4)]
        cluster = Cluster(hosts, ranks, through_a_switch([Link.rated()] * 4))
        found.add(planner("qwen3-8b", cluster, context=8192).choose().forecast.plan)
    assert len(found) == 1


@pytest.mark.parametrize("shape", ["qwen3-8b", "qwen3-30b-a3b"])
def test_more_machines_are_never_much_slower(shape):
    choices = [planner(shape, Machines(count=n)).choose() for n in (1, 2, 3, 5, 8, 20, 256)]
    seconds = np.array([choice.forecast.decode_s for choice in choices])
    assert (seconds[1:] < 1.1 * seconds[:-1]).all() and seconds[-1] < seconds[0] / 1.5


@pytest.mark.parametrize(
    "network", [{"link": "100mbit"}, {"link": "100gbit", "latency_us": 2, "message_us": 0.5}]
)
def test_no_added_host_makes_an_answer_slower(network):
    clusters = (Machines(count=n, **network) for n in (1, 2, 3, 4, 5, 6, 7, 8, 64, 256))
    forecasts = (planner("qwen3-8b", each, quant="q4_0").choose().forecast for each in clusters)
    seconds = np.array([each.seconds(Workload()) for each in forecasts])
    assert (seconds <= TIE * np.minimum.accumulate(seconds)).all()


def test_windows_lengthen_the_context_and_move_a_pipelines_cut(tmp_path):
    def choose(window, *kinds, context=None, **parallel):
        config = json.loads((SHAPES / "qwen3-8b" / "config.json").read_text())
        config |= {"model_type": "qwen2", "use_sliding_window": bool(window)}
        config |= {"sliding_window": window, "max_window_layers": 6}
        (tmp_path / "config.json").write_text(json.dumps(config))
        header, cluster = outline(str(tmp_path), None, None, None), build_cluster(list(kinds))
        return Planner(header, cluster, ParallelConfig(**parallel), Workload(context)).choose()

    full, windowed = (choose(window, Machines(memory="7G")).forecast for window in (None, 128))
    assert windowed.longest_context > 5 * full.longest_context  # 6 of 36 layers still grow
    assert windowed.prefill_s < full.prefill_s
    longest = windowed.longest_context
    assert windowed.shortfalls(longest).max() <= 0 < windowed.shortfalls(longest + 32).max()
    full, windowed = (
        choose(window, Machines(count=2), context=32768, plan="pipeline").forecast
        for window in (None, 128)
    )
    assert windowed.plan.stages[0].last_sublayer < full.plan.stages[0].last_sublayer


def test_the_stage_that_runs_a_draft_model_gets_fewer_layers():
    cluster, parallel = build_cluster([Machines(count=3)]), ParallelConfig(plan="pipeline")
    plain, drafting = (
        Planner(cost_model("qwen3.5-27b"), cluster, parallel, Workload(1024, draft=draft)).choose()
        for draft in (None, cost_model("qwen3-8b").header)
    )
    assert (
        drafting.forecast.plan.stages[0].last_sublayer < plain.forecast.plan.stages[0].last_sublayer
    )


def test_a_slower_leader_works_alone_if_the_faster_host_is_far_away():
    hosts = Machines(read_gb_s=10), Machines(read_gb_s=15, latency_us=200_000)
    assert planner("qwen3-8b", *hosts).choose().forecast.plan.ranks == [0]
