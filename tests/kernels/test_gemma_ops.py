"""The ops that Gemma brought, at its real widths, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest

from spmd.kernels import ops
from spmd.kernels.backend import Segment
from spmd.kernels.ops import Buffer
from support import backends
from support.op_checks import check, normal, one_segment


@pytest.fixture(params=backends.NAMES)
def backend(request):
    return backends.backend_named(request.param)


def test_scale_cap_activation_and_a_norm_without_a_gate(backend):
    x, up, out = (Buffer(name, 1280) for name in "xuo")
    program = [
        ops.GatedNorm(x, None, "norm", 256, 256, 1e-6),
        ops.ActivateAndMul(x, up, "gelu_tanh"),
        ops.Scale(x, "scalar"),
        ops.SoftCap(x, 30.0),
        ops.Copy(x, out),
    ]
    ups = normal(3, up.width, seed=1) * np.float32([[1], [30], [1e30]])
    steps = [(one_segment(3), {x: np.abs(normal(3, x.width)), up: ups})]
    weights = {"norm": np.abs(normal(256)), "scalar": normal(16)}
    check(backend, steps, program, weights, threads=2)


@pytest.mark.thorough
@pytest.mark.parametrize("is_quantized", [False, True])
def test_wide_heads_with_values_from_keys_serve_a_later_layer(backend, is_quantized):
    queries, later, out = (Buffer(name, 16 * 512) for name in "qlo")
    keys, cache = Buffer("k", 2 * 512), ops.Cache(0, 2, 512, is_quantized)
    rope = ops.Rope((*1e6 ** -np.linspace(0, 0.25, 64), *[0.0] * 192))
    norm = ops.HeadNorm("norm", "norm", 512, 1e-6, norms_values=True)
    program = [
        ops.RopeStore(queries, keys, keys, cache, rope, None, norm),
        ops.RopeStore(later, None, None, cache, rope, None, replace(norm, keys=None)),
        ops.Attend(later, cache, 8, 0, 1.0, out),
    ]
    steps = []
    for start, rows in (0, 70), (70, 1):
        inputs = {
            x: 9 * normal(rows, x.width, seed=n) for n, x in enumerate((queries, keys, later))
        }
        steps.append(([Segment(range(rows), start, [range(8)])], inputs))
    # A last bit may round a cached value the other way.
    tolerance = 1e-2 if is_quantized else 1e-3
    check(backend, steps, program, {"norm": normal(512) / 5}, threads=2, tolerance=tolerance)
