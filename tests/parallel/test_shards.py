from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.io.model_file import Manifest
from spmd.io.parts import Part
from spmd.parallel.shard import Shard
from spmd.planner.cost_model import CostModel
from spmd.planner.experts import ExpertShape, prefers_whole
from spmd.planner.layouts import even_groups, lay_out
from spmd.planner.stages import SublayerBytes, cut_stages
from support import tiny

read = cache(Manifest.read)


@pytest.mark.parametrize("name", tiny.CONFIGS)
@given(
    shares=st.lists(st.sampled_from([1, 1, 2, 0.3]), min_size=1, max_size=20),
    stages=st.integers(1, 6),
    way=st.sampled_from([{"experts": "inside"}, {"experts": "whole"}, {"exact": True}]),
)
def test_shards_cover_the_file_and_only_small_things_repeat(model_file, name, shares, stages, way):
    header = read(Path(model_file(name, "q4"))).header
    groups = even_groups(range(len(shares)), min(stages, len(shares), header.spec.sublayer_count))
    plan = lay_out(CostModel(header).loads(64), groups, shares, **way)
    boxes = {k: v for t in header.tensors for k, v in Part(t).boxes(header).items()}
    holders = {dataset: np.zeros(box.size, int) for dataset, box in boxes.items()}
    may_repeat = (
        {"embedding", "embedding.supers"} if header.spec.lm_head.tied and stages > 1 else set()
    )
    for rank in range(len(shares)):
        for part in Shard(header, plan, rank).parts():
            for dataset, box in part.boxes(header).items():
                holders[dataset][box.offsets()[:, None] + np.arange(box.run_bytes)] += 1
                is_kv = part.tensor.rows.group > 1
                if is_kv or not any(part[1:4]) or (part.columns and "supers" in dataset):
                    may_repeat.add(dataset)
    for dataset, counts in holders.items():
        assert counts.min() >= 1 and (counts.max() == 1 or dataset in may_repeat), dataset


def test_stages_are_balanced_by_bytes_and_time_and_not_by_count():
    heavy_start = np.array([4.0, 4, 1, 1, 1, 1, 1, 1, 1, 1])
    assert cut_stages(SublayerBytes(heavy_start, heavy_start), [1, 1]) == [range(2), range(2, 10)]
    assert cut_stages(SublayerBytes(heavy_start, heavy_start), [3, 1]) == [range(6), range(6, 10)]
    assert cut_stages(SublayerBytes(heavy_start, np.ones(10)), [1, 1]) == [range(4), range(4, 10)]
    assert [
        len(each) for each in cut_stages(SublayerBytes(heavy_start, heavy_start), [1] * 10)
    ] == [1] * 10


def test_experts_go_whole_only_where_they_are_too_narrow_to_split():
    assert not any(prefers_whole(ExpertShape(128, 8, 768, 32), (1,) * n) for n in (2, 4, 8))
    assert prefers_whole(ExpertShape(128, 8, 32, 32), (1,) * 4)
