"""Attention over one rank's pages of a split cache, and the merging of such results."""

import numpy as np
import pytest

from spmd.kernels import ops
from spmd.kernels.backend import Segment
from spmd.kernels.ops import Buffer
from spmd.kernels.runtime import isa
from support import backends
from support.jobs import thorough
from support.op_checks import check, normal, one_segment

HEADS, WIDTH, ROWS = 3, 32, 900
USUAL = isa.available()[0].name, "opencl"
INPUTS = Buffer("q", HEADS * WIDTH), Buffer("k", WIDTH), Buffer("v", WIDTH)
WEIGHTS = {"sinks": np.float32([-2, 1, 6])}
PAGES = [*range(27, 30), *range(27)]
# The first steps come before a rank's first page. The short ones at the end are run in parts.
SPANS = (0, 3), (3, 40), (40, 300), (300, 600), (600, ROWS), (0, 1), (28, 37), (60, 70), (890, 899)


@pytest.fixture(params=[name if name in USUAL else thorough(name) for name in backends.NAMES])
def backend(request):
    return backends.backend_named(request.param)


def attend(backend, shard, sinks=None, pages=PAGES):
    cache = ops.Cache(0, 1, WIDTH, shard=shard)
    out = Buffer("out", HEADS * (WIDTH + ops.LSE_WIDTH * shard.is_split))
    rope = ops.Rope(tuple(1e4 ** -np.linspace(0, 1, WIDTH // 2)))
    program = [
        ops.RopeStore(*INPUTS, cache, rope),
        ops.Attend(INPUTS[0], cache, HEADS, 0, 0.4, out, sinks),
    ]
    data = {each: normal(ROWS, each.width, seed=n) for n, each in enumerate(INPUTS)}
    steps = [
        ([Segment([0] * (b - a), a, [pages])], {each: x[a:b] for each, x in data.items()})
        for a, b in SPANS
    ]
    # A key that lies between two f16 values may round either way after rope.
    results = check(backend, steps, program, WEIGHTS, 2, 2e-3)
    whole = np.concatenate(results[:5])
    for (a, b), again in zip(SPANS[5:], results[5:], strict=True):
        np.testing.assert_array_equal(again, whole[a:b])
    return whole


@pytest.mark.parametrize("sinks", [None, "sinks"])
def test_merged_shards_give_what_the_whole_cache_does(backend, sinks):
    parts = np.hstack(
        [attend(backend, ops.CacheShard(3, held)) for held in (range(1), range(1, 3))]
    )
    x, rows = Buffer("x", parts.shape[1]), [*range(100), *range(ROWS - 100, ROWS)]
    merge = ops.MergeAttention(x, WIDTH, Buffer("out", HEADS * WIDTH), sinks)
    (merged,) = check(backend, [(one_segment(len(rows)), {x: parts[rows]})], [merge], WEIGHTS)
    np.testing.assert_allclose(merged, attend(backend, ops.ALL_PAGES, sinks)[rows], 0, 1e-5)


def test_a_page_of_the_wrong_rank_is_refused(backend):
    with pytest.raises(ValueError, match="another rank holds"):
        attend(backend, ops.CacheShard(3, range(1)), pages=range(1, 32))
