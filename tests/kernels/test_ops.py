"""Every kernel against the NumPy reference, on every instruction set that can run here."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.kernels.formats import FORMATS, IntegerFormat, Matrix
from spmd.kernels.ops import Buffer, Rows
from spmd.kernels.reference import Reference
from support.instruction_sets import INSTRUCTION_SETS
from support.matrices import random_codes

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
row_counts, thread_counts = st.integers(1, 40), st.integers(1, 3)


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, ids=lambda each: each.name)
def compiler(request, spmd_cache):
    return Compiler(request.param, spmd_cache / "kernels")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrix(format, rows, columns, panels=1, seed=1):
    if isinstance(format, IntegerFormat):
        return Matrix.pack(format, random_codes(format, rows, columns, seed), panels)
    return Matrix.pack(format, normal(rows, columns, seed=seed) * np.float32(columns**-0.5), panels)


def one_segment(rows):
    return [Segment(range(rows), 0, range(8))]


def check(compiler, steps, program, weights=None, threads=1, tolerance=2e-5, pairs=16):
    """Runs (batch, input buffers) steps on both backends; returns the compiled one's results."""
    frequencies = 10000.0 ** -np.linspace(0, 1, pairs)
    program = ops.Program(tuple(program), program[-1].out, frequencies)
    reference = Reference(program, weights or {})
    compiled = CpuExecutable(program, weights or {}, Capacity(320, 32), compiler, threads)
    results = []
    try:
        for batch, inputs in steps:
            compiled.memory(program.result)[:] = np.nan
            for buffer, values in inputs.items():
                compiled.memory(buffer)[: len(values)] = reference.buffers[buffer] = values
            results.append(compiled.run(batch).copy())
            np.testing.assert_allclose(results[-1], reference.run(batch), tolerance, tolerance)
    finally:
        compiled.close()
    return results


@each_format
@given(
    row_counts,
    st.integers(1, 9),
    st.integers(1, 5),
    st.sampled_from([1, 2, 3, 8, 35]),
    thread_counts,
)
def test_matmul(compiler, format, rows, strips, panels, run, threads):
    x, out = Buffer("x", 32 * panels * run), Buffer("out", 16 * strips)
    weights, values = {"w": matrix(format, out.width, x.width, panels)}, normal(rows, x.width)
    steps = [(one_segment(rows), {x: values}), (one_segment(1), {x: values[-1:]})]
    together, alone = check(compiler, steps, [ops.Matmul(x, "w", out)], weights, threads)
    np.testing.assert_array_equal(together[-1:], alone)


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q6_s", "q6_k", "q8_0"])
def test_the_largest_codes_and_activations_do_not_overflow(compiler, name):
    codes = random_codes(FORMATS[name], 16, 64)
    codes.codes[::2], codes.codes[1::2] = 0, 2 ** FORMATS[name].bits - 1
    codes.factors[:] = np.abs(codes.factors)
    x, values = Buffer("x", 64), np.float32([[1] * 64, [-1] * 64, [0] * 64, [1e30] * 64])
    steps = [(one_segment(rows), {x: values[:rows]}) for rows in (1, 4)]
    weights = {"w": Matrix.pack(FORMATS[name], codes)}
    check(compiler, steps, [ops.Matmul(x, "w", Buffer("out", 16))], weights)


@pytest.mark.parametrize("name", ["q4_k", "q6_k"])
def test_columns_may_start_anywhere_under_a_super_scale(compiler, name):
    whole = matrix(FORMATS[name], 32, 640, panels=20)
    part = Matrix(whole.format, whole.data[13:18], whole.supers[:, 1:], skew=5)
    np.testing.assert_array_equal(part.decode(), whole.decode()[:, 13 * 32 : 18 * 32])
    x = Buffer("x", 160)
    steps = [(one_segment(rows), {x: normal(rows, 160)}) for rows in (1, 3)]
    check(compiler, steps, [ops.Matmul(x, "w", Buffer("out", 32))], {"w": part})


@pytest.mark.parametrize("name", ["f16", "q4_k"])
@given(
    row_counts,
    st.integers(1, 20),
    st.integers(1, 4),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([slice(None), slice(1, None), slice(2)]),
    thread_counts,
)
def test_experts(compiler, name, rows, count, active, turns, renormalise, held, threads):
    x, scores, out, width = Buffer("x", 64), Buffer("scores", 32), Buffer("out", 64), 32 * turns
    weights = {
        role: matrix(FORMATS[name], count * width, 64, seed=n) for n, role in enumerate("gu")
    }
    weights["d"] = matrix(FORMATS[name], count * 64, width, turns)
    experts = ops.Experts(count, min(active, count), renormalise, range(count)[held])
    inner = Buffer("inner", width, slots=experts.active)
    program = [
        ops.Dispatch(x, scores, experts, *"gu", 32, inner),
        ops.Combine(inner, experts, "d", out),
    ]
    inputs = {x: normal(rows, 64), scores: normal(rows, 32).round(1)}  # with ties
    last = {buffer: values[-1:] for buffer, values in inputs.items()}
    steps = [(one_segment(rows), inputs), (one_segment(1), last)]
    # An inner activation between two int8 steps may round either way.
    together, alone = check(
        compiler, steps, program, weights, threads, 2e-5 if name == "f16" else 2e-2
    )
    np.testing.assert_array_equal(together[-1:], alone)


@each_format
@pytest.mark.parametrize("size", [1, 300])
def test_gated_matmul(compiler, format, size):
    x, out = Buffer("x", 96), Buffer("out", 64)
    weights = {"gate": matrix(format, 64, 96), "up": matrix(format, 64, 96, seed=2)}
    steps = [(one_segment(rows), {x: normal(rows, 96) * size}) for rows in (1, 11)]
    check(compiler, steps, [ops.GatedMatmul(x, "gate", "up", out)], weights, 2, 2e-5 * size**2)


@each_format
def test_embed_gives_zeros_for_other_ranks_tokens(compiler, format):
    program = [ops.Embed("table", 16, Buffer("out", 320), scale=3.0)]
    weights = {"table": matrix(format, 48, 320)}
    (out,) = check(compiler, [(one_segment(70), {})], program, weights, threads=2, tolerance=0)
    assert out.any(axis=1).tolist() == [16 <= token < 64 for token in range(70)]


@given(row_counts, st.integers(1, 9), st.booleans(), st.sampled_from([0, 1e-3, 1, 1e4]))
def test_add_norm(compiler, rows, blocks, has_branch, size):
    residual, branch, out = (Buffer(name, 32 * blocks) for name in ("residual", "branch", "out"))
    inputs = {
        residual: normal(rows, out.width) * size,
        branch: normal(rows, out.width, seed=1) * size,
    }
    op = ops.AddNorm(residual, branch if has_branch else None, "w", 1e-5, out, 0.25, 1.5)
    # The second op sees whether the first one kept its sum in the residual.
    check(compiler, [(one_segment(rows), inputs)], [op, op], {"w": normal(out.width)}, threads=2)
    add = ops.Add(branch, residual, 0.25)
    check(compiler, [(one_segment(rows), inputs)], [add], tolerance=2e-5 * max(size, 1))


def test_copy_and_clear(compiler):
    x, out = Buffer("x", 48), Buffer("out", 32, Rows.OUTPUTS)
    batch = [Segment([0] * 5, 0, [0], 2), Segment([0] * 3, 0, [1], 0), Segment([0], 0, [2], 1)]
    steps = [(batch, {x: normal(9, 48)})]
    (kept,) = check(compiler, steps, [ops.Copy(x, out, 16)], tolerance=0)
    np.testing.assert_array_equal(kept, normal(9, 48)[[3, 4, 8], 16:])
    check(compiler, steps, [ops.Copy(x, Buffer("all", 16))], tolerance=0)
    check(compiler, steps, [ops.Clear(out)], tolerance=0)


def attention(heads, group, skew, width, window=None, extras=False):
    cache = ops.Cache(0, (heads - 1 + skew) // group + 1, width)
    queries, out = Buffer("q", heads * width), Buffer("out", heads * width)
    keys, values = Buffer("k", cache.heads * width), Buffer("v", cache.heads * width)
    options = [("bq", "bk", "bv"), ops.HeadNorm("nq", "nk", width - 8, 1e-5)] if extras else []
    sizes = {"bq": queries.width, "bk": keys.width, "bv": keys.width, "nq": width, "nk": width}
    weights = {name: normal(size, seed=n) for n, (name, size) in enumerate(sizes.items())}
    program = [
        ops.RopeStore(queries, keys, values, cache, *options),
        ops.Attend(queries, cache, group, skew, 2 * width**-0.5, out, window),
    ]
    return program, (queries, keys, values), weights


@given(
    heads=st.integers(1, 7),
    group=st.integers(1, 5),
    skew=st.integers(0, 4),
    width=st.sampled_from([32, 64, 96]),
    lengths=st.lists(st.sampled_from([1, 2, 31, 33, 70]), min_size=1, max_size=4),
    threads=thread_counts,
    window=st.sampled_from([None, 1, 20, 140]),
    extras=st.booleans(),
)
def test_attention(compiler, heads, group, skew, width, lengths, threads, window, extras):
    """Two sequences on shuffled pages grow unevenly; one then runs again in a single step."""
    program, buffers, weights = attention(heads, group, skew % group, width, window, extras)
    pages = np.random.default_rng(0).permutation(32).reshape(2, 16)
    total = sum(lengths)
    data = {buffer: normal(total, buffer.width, seed=n) for n, buffer in enumerate(buffers)}
    steps = []
    for turn, length in enumerate(lengths):
        start = sum(lengths[:turn])
        batch = [Segment([0], turn, pages[0]), Segment([0] * length, start, pages[1])]
        rows = [-1 - turn % total, *range(start, start + length)]
        steps.append((batch, {buffer: values[rows] for buffer, values in data.items()}))
    steps.append(([Segment([0] * total, 0, pages[0])], data))
    # A key that lies between two f16 values may round either way after rope.
    *pieces, whole = check(compiler, steps, program, weights, threads, 2e-3, width // 2)
    np.testing.assert_array_equal(np.concatenate([piece[1:] for piece in pieces]), whole)


def test_the_cache_rounds_as_f16_does_and_saturates(compiler):
    program, (queries, keys, values), _ = attention(1, 1, 0, 2048)
    spread = normal(1, 2048) * np.float32(10) ** np.linspace(-9, 6, 2048, dtype=np.float32)
    inputs = {queries: normal(1, 2048), keys: normal(1, 2048), values: spread}
    check(compiler, [(one_segment(1), inputs)], program, tolerance=0, pairs=1024)


@pytest.mark.parametrize(
    "segment",
    [
        Segment([0] * 321, 0, range(11)),
        Segment([0], 32, [0]),
        Segment([0], 0, [32]),
        Segment([0], 0, [0], 2),
    ],
)
def test_a_batch_that_would_leave_its_memory_is_refused(compiler, segment):
    with pytest.raises(ValueError, match=r"segment|step"):
        check(compiler, [([segment], {})], [ops.Clear(Buffer("out", 16))])
