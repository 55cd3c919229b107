"""Routing and biases against the NumPy reference, on every backend that can run here."""

import numpy as np
import pytest

from spmd.kernels import ops
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.ops import Buffer
from support import backends
from support.op_checks import check, matrix, normal, one_segment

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


@pytest.mark.parametrize("held", [range(5), range(1, 3)], ids=str)
def test_biases_and_a_clamped_swiglu(backend, held):
    """The rank has 64 of each expert's 128 inner columns."""
    x, scores, out = Buffer("x", 64), Buffer("scores", 16), Buffer("out", 96)
    ids, shares, inner = Buffer("ids", 16), Buffer("weights", 16), Buffer("inner", 64, slots=2)
    experts, biases = ops.Experts(5, 2, held, ids), ops.GatedBiases("bg", "bu", 128, 32)
    program = [
        ops.Route(scores, 5, 2, True, ids, shares),
        ops.ExpertGatedMatmul(x, experts, *"gu", 32, inner, "swiglu_oai", 1.5, biases),
        ops.ExpertMatmul(inner, experts, "d", shares, out),
        ops.AddExpertBiases(out, "bd", 5, 2, ids, shares),
        ops.AddBias(out, "b"),
        ops.Copy(out, Buffer("result", 96)),
    ]
    sizes = {"bg": 5 * 128, "bu": 5 * 128, "bd": 5 * 96, "b": 96}
    weights = {name: normal(size, seed=n) for n, (name, size) in enumerate(sizes.items())}
    weights |= {role: matrix(FORMATS["f16"], 5 * 64, 64, seed=n) for n, role in enumerate("gu")}
    weights["d"] = matrix(FORMATS["f16"], 5 * 96, 64, panels=2)
    inputs = {x: normal(21, 64), scores: normal(21, 16)}
    last = {buffer: values[-1:] for buffer, values in inputs.items()}
    steps = [(one_segment(21), inputs), (one_segment(1), last)]
    together, alone = check(backend, steps, program, weights, threads=2)
    np.testing.assert_array_equal(together[-1:], alone)
