"""The ops of latent attention."""

import numpy as np
import pytest

from spmd.kernels import ops
from spmd.kernels.backend import Segment
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.ops import Buffer
from spmd.kernels.runtime import isa
from support import backends
from support.jobs import thorough
from support.op_checks import check, matrix, normal, one_segment

ROPE, LATENT, ROWS = 32, 96, 560
USUAL = isa.available()[0].name, "opencl"
# The short steps are run in parts, and the last of them straddles two.
SPANS = (0, 300), (300, ROWS), (0, 1), (559, 560), (505, 518)


@pytest.fixture(params=[name if name in USUAL else thorough(name) for name in backends.NAMES])
def backend(request):
    return backends.backend_named(request.param)


@pytest.mark.parametrize("name", ["q4_0", "f16"])
def test_each_head_has_its_own_matrix(backend, name):
    heads, weights = 5, {"w": matrix(FORMATS[name], 5 * 48, 64)}
    x, out = Buffer("x", heads * 64), Buffer("out", heads * 48)
    data = normal(70, x.width)
    steps = [(one_segment(rows), {x: data[:rows]}) for rows in (70, 1, 3)]
    whole, *pieces = check(backend, steps, [ops.HeadMatmul(x, "w", heads, out)], weights, 2)
    for piece in pieces:
        np.testing.assert_array_equal(piece, whole[: len(piece)])


@pytest.mark.parametrize(
    ("heads", "size", "is_quantized"), [(26, 1, False), (3, 1e6, False), (3, 1e-2, True)]
)
def test_attention_over_latents(backend, heads, size, is_quantized):
    """The latents are `size` times as large as the keys, so one scale could not serve both."""
    cache = ops.Cache(0, 1, ROPE, is_quantized, latent_width=LATENT)
    turning, absorbed = Buffer("turning", heads * ROPE), Buffer("absorbed", heads * LATENT)
    keys, latents = Buffer("keys", ROPE), Buffer("latents", LATENT)
    queries = Buffer("queries", heads * cache.query_width)
    attended, out = (Buffer(name, heads * LATENT) for name in ("attended", "out"))
    rope = ops.Rope(tuple(1e4 ** -np.linspace(0, 1, ROPE // 2)))
    program = [
        ops.RopeStore(turning, keys, latents, cache, rope),
        ops.ConcatHeads(turning, absorbed, heads, queries),
        ops.Attend(queries, cache, 128, 7, 0.2, attended),
        ops.Clear(out),
        ops.Add(attended, out, 1 / size),
    ]
    sizes = {turning: 1, keys: 1, absorbed: 1 / size, latents: size}
    data = {x: normal(ROWS, x.width, seed=n) * sizes[x] for n, x in enumerate(sizes)}
    steps = [
        ([Segment([0] * (b - a), a, [range(31, 13, -1)])], {x: v[a:b] for x, v in data.items()})
        for a, b in SPANS
    ]
    # After rope, a key may round either way; and a step of int8 is 16 times one of f16.
    results = check(backend, steps, program, None, 2, 2e-3 * 16**is_quantized)
    whole = np.concatenate(results[:2])
    for (a, b), again in zip(SPANS[2:], results[2:], strict=True):
        np.testing.assert_array_equal(again, whole[a:b])
