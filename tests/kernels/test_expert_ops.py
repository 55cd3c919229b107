"""Routing against the NumPy reference, on every backend that can run here."""

import numpy as np
import pytest

from spmd.kernels import ops
from spmd.kernels.ops import Buffer
from support import backends
from support.op_checks import check, normal, one_segment

SIGMOID = {"scoring": "sigmoid", "selection_bias": "selection"}
ROUTERS = {
    "deepseek": (256, 8, True, SIGMOID | {"groups": 8, "active_groups": 4, "scale": 2.5}),
    "kimi": (384, 8, True, SIGMOID | {"scale": 2.827}),
    "narrow groups": (21, 4, False, SIGMOID | {"groups": 7, "active_groups": 2}),
    "plain sigmoid": (40, 6, False, {"scoring": "sigmoid"}),
    "gpt-oss": (32, 4, True, {"bias": "bias"}),
    "gemma": (128, 8, True, {"expert_scales": "scales"}),
    "softmax": (60, 4, False, {}),
}


@pytest.fixture(scope="module", params=backends.NAMES)
def backend(request):
    return backends.backend_named(request.param)


@pytest.mark.parametrize("name", ROUTERS)
def test_route(backend, name):
    experts, active, renormalize, options = ROUTERS[name]
    scores = Buffer("scores", -(-experts // 16) * 16)
    ids, shares, out = Buffer("ids", 16), Buffer("weights", 16), Buffer("out", 32)
    route = ops.Route(scores, experts, active, renormalize, ids, shares, **options)
    program = [route, ops.Copy(ids, out), ops.Copy(shares, out, first_out_column=16)]
    names = "bias", "selection", "scales"
    weights = {each: normal(scores.width, seed=n) / 4 for n, each in enumerate(names)}
    values = normal(19, scores.width).round(1)  # with ties
    values[:, experts:], values[0] = np.nan, 0
    unused = dict.fromkeys((ids, shares), np.zeros((19, 16), np.float32))
    steps = [(one_segment(19), {scores: values} | unused), (one_segment(1), {scores: values[-1:]})]
    together, alone = check(backend, steps, program, weights, threads=2)
    np.testing.assert_array_equal(together[-1:], alone)
