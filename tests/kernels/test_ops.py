"""Every kernel against the NumPy reference, on every backend that can run here."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.cpu.lowering.call_list import native
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import UINT4, IntegerFormat, Matrix
from spmd.kernels.ops import Buffer, Rows
from spmd.kernels.reference import Reference
from spmd.sampling.sampler import SampleRequest, SamplingParams
from support import backends
from support.matrices import TESTED_FORMATS, random_codes
from support.op_checks import check, matrix, normal, one_segment

each_format = pytest.mark.parametrize("format", TESTED_FORMATS.values(), ids=TESTED_FORMATS)
row_counts, thread_counts = st.integers(1, 40), st.integers(1, 3)


@pytest.fixture(scope="module", params=backends.NAMES)
def backend(request):
    backend = backends.backend_named(request.param)
    if backend.name == "cpu":  # each start of the compiler takes as long as two of these
        cases = (
            item.callspec.params for item in request.session.items if hasattr(item, "callspec")
        )
        formats = {
            c["format"] for c in cases if "format" in c and c.get("backend") == request.param
        }
        backend.compiler.compile(matmul_kernel(each) for each in formats)
    return backend


def matmul_kernel(format):
    kind = "integer" if isinstance(format, IntegerFormat) else "float"
    return native(f"{kind}_matmul:matmul", format.constants)


@each_format
@given(
    row_counts,
    st.integers(1, 9),
    st.integers(1, 5),
    st.sampled_from([1, 2, 3, 8, 35]),
    thread_counts,
)
@example(rows=11, strips=2, panels=2, run=3, threads=1)
@example(rows=35, strips=5, panels=3, run=7, threads=2)  # a strip is left without a partner
@example(rows=2, strips=23, panels=1, run=2, threads=3)  # streams of strips, and some left over
@example(rows=3, strips=3, panels=9, run=1, threads=1)  # the same of panels
def test_matmul(backend, format, rows, strips, panels, run, threads):
    x, out = Buffer("x", 32 * panels * run), Buffer("out", 16 * strips)
    weights, values = {"w": matrix(format, out.width, x.width, panels)}, normal(rows, x.width)
    steps = [(one_segment(rows), {x: values}), (one_segment(1), {x: values[-1:]})]
    together, alone = check(backend, steps, [ops.Matmul(x, "w", out)], weights, threads)
    np.testing.assert_array_equal(together[-1:], alone)


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "q5_k", "q6_s", "q6_k", "q8_0"])
def test_the_largest_codes_and_activations_do_not_overflow(backend, name):
    codes = random_codes(FORMATS[name], 16, 64)
    codes.codes[::2], codes.codes[1::2] = 0, 2 ** FORMATS[name].bits - 1
    codes.factors[:] = 127 if FORMATS[name].has_supers else np.abs(codes.factors)
    x, values = Buffer("x", 64), np.float32([[1] * 64, [-1] * 64, [0] * 64, [1e30] * 64] * 2)
    steps = [(one_segment(rows), {x: values[:rows]}) for rows in (1, 4, 8)]
    weights = {"w": Matrix.pack(FORMATS[name], codes)}
    check(backend, steps, [ops.Matmul(x, "w", Buffer("out", 16))], weights)


def test_a_new_format_needs_only_its_description(backend):
    """No kernel was written for a table of 8 values, with scales of 4 bits."""
    format = IntegerFormat("new", (2, 1), False, UINT4, 2, table=(-31, -20, -11, -3, 3, 9, 17, 28))
    codes, x = random_codes(format, 32, 320), Buffer("x", 320)
    weights = {"w": Matrix.pack(format, codes)}
    np.testing.assert_array_equal(weights["w"].decode(), format.decode(codes))
    steps = [(one_segment(rows), {x: normal(rows, 320)}) for rows in (1, 11)]
    check(backend, steps, [ops.Matmul(x, "w", Buffer("out", 32))], weights)


@pytest.mark.parametrize("name", ["q4_k", "q6_k"])
def test_columns_may_start_anywhere_under_a_super_scale(backend, name):
    whole = matrix(FORMATS[name], 32, 640, panels=20)
    part = Matrix(whole.format, whole.data[13:18], whole.supers[:, 1:], super_offset=5)
    np.testing.assert_array_equal(part.decode(), whole.decode()[:, 13 * 32 : 18 * 32])
    x = Buffer("x", 160)
    steps = [(one_segment(rows), {x: normal(rows, 160)}) for rows in (1, 3)]
    check(backend, steps, [ops.Matmul(x, "w", Buffer("out", 32))], {"w": part})


def moe(x, scores, out, width, count, active, renormalize, held):
    ids, weights, inner = (
        Buffer("ids", 16),
        Buffer("weights", 16),
        Buffer("inner", width, slots=active),
    )
    experts = ops.Experts(count, active, held, ids)
    return [
        ops.Route(scores, count, active, renormalize, ids, weights),
        ops.ExpertGatedMatmul(x, experts, *"gu", 32, inner),
        ops.ExpertMatmul(inner, experts, "d", weights, out),
    ]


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
@example(rows=11, count=5, active=2, panels=2, renormalize=False, held=slice(1, None), threads=1)
@example(rows=2, count=3, active=2, panels=7, renormalize=True, held=slice(None), threads=2)
def test_experts(backend, name, rows, count, active, panels, renormalize, held, threads):
    x, scores, out, width = Buffer("x", 64), Buffer("scores", 32), Buffer("out", 64), 32 * panels
    weights = {
        role: matrix(FORMATS[name], count * width, 64, seed=n) for n, role in enumerate("gu")
    }
    weights["d"] = matrix(FORMATS[name], count * 64, width, panels)
    program = moe(x, scores, out, width, count, min(active, count), renormalize, range(count)[held])
    inputs = {x: normal(rows, 64), scores: normal(rows, 32).round(1)}  # with ties
    last = {buffer: values[-1:] for buffer, values in inputs.items()}
    steps = [(one_segment(rows), inputs), (one_segment(1), last)]
    # An inner activation between two int8 steps may round either way.
    together, alone = check(
        backend, steps, program, weights, threads, 2e-5 if name == "f16" else 2e-2
    )
    np.testing.assert_array_equal(together[-1:], alone)


@each_format
@pytest.mark.parametrize("size", [1, 300])
def test_gated_matmul(backend, format, size):
    x, out = Buffer("x", 96), Buffer("out", 64)
    weights = {"gate": matrix(format, 64, 96), "up": matrix(format, 64, 96, seed=2)}
    steps = [(one_segment(rows), {x: normal(rows, 96) * size}) for rows in (1, 11)]
    check(backend, steps, [ops.GatedMatmul(x, "gate", "up", out)], weights, 2, 2e-5 * size**2)


@pytest.mark.parametrize("size", [1, 300])
def test_gelu_is_the_tanh_form(backend, size):
    x, out = Buffer("x", 32), Buffer("out", 32)
    weights, values = (
        {"w": Matrix.pack(FORMATS["f32"], np.eye(32, dtype="f4"))},
        normal(5, 32) * size,
    )
    program = [ops.GatedMatmul(x, "w", "w", out, "gelu_tanh")]
    (found,) = check(backend, [(one_segment(5), {x: values})], program, weights)
    gelu = values / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (values + 0.044715 * values**3)))
    np.testing.assert_allclose(found, gelu * values, 1e-5, 1e-6)


@given(row_counts, st.integers(1, 5), st.integers(0, 9))
@example(rows=5, runs=3, first=2)
def test_a_norm_over_the_sums_of_squares_of_all_runs_is_an_rms_norm(backend, rows, runs, first):
    x, squares, out = Buffer("x", 64 * runs), Buffer("squares", 32), Buffer("out", 64 * runs)
    program = [
        ops.Clear(squares),
        ops.SumSquares(x, 64, range(1), squares, first),
        ops.SumSquares(x, 64, range(1, runs), squares, first + 1),
        ops.ShardedNorm(x, "w", squares, range(first, first + runs), x.width, 1e-5),
        ops.Copy(x, out),
    ]
    values, weight = normal(rows, x.width), normal(x.width)
    (found,) = check(backend, [(one_segment(rows), {x: values})], program, {"w": weight}, threads=2)
    expected = values / np.sqrt(np.mean(values**2, -1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(found, expected, 1e-5)


@pytest.mark.parametrize("name", [n for n in TESTED_FORMATS if not n.endswith("_128")])
def test_embed_gives_zeros_for_other_ranks_tokens(backend, name):
    program = [ops.Embed("table", 16, Buffer("out", 320), scale=3.0)]
    weights = {"table": matrix(FORMATS[name], 48, 320)}
    (out,) = check(backend, [(one_segment(70), {})], program, weights, threads=2, tolerance=0)
    assert out.any(axis=1).tolist() == [16 <= token < 64 for token in range(70)]


@given(row_counts, st.integers(1, 9), st.booleans(), st.sampled_from([0, 1e-3, 1, 1e4]))
@example(rows=2, blocks=3, has_branch=True, size=1)
def test_add_norm(backend, rows, blocks, has_branch, size):
    residual, branch, out = (Buffer(name, 32 * blocks) for name in ("residual", "branch", "out"))
    inputs = {
        residual: normal(rows, out.width) * size,
        branch: normal(rows, out.width, seed=1) * size,
    }
    op = ops.AddNorm(residual, branch if has_branch else None, "w", 1e-5, out, 0.25, 1.5)
    # The second op sees whether the first one kept its sum in the residual.
    check(backend, [(one_segment(rows), inputs)], [op, op], {"w": normal(out.width)}, threads=2)
    add = ops.Add(branch, residual, 0.25)
    check(backend, [(one_segment(rows), inputs)], [add], tolerance=2e-5 * max(size, 1))


def test_copy_and_clear(backend):
    x, out = Buffer("x", 48), Buffer("out", 32, Rows.OUTPUTS)
    batch = [
        Segment([0] * 5, 0, [[0]], 2),
        Segment([0] * 3, 0, [[1]], 0),
        Segment([0], 0, [[2]], 1),
    ]
    steps = [(batch, {x: normal(9, 48)})]
    (kept,) = check(backend, steps, [ops.Copy(x, out, 16)], tolerance=0)
    np.testing.assert_array_equal(kept, normal(9, 48)[[3, 4, 8], 16:])
    check(backend, steps, [ops.Copy(x, Buffer("all", 16))], tolerance=0)
    check(backend, steps, [ops.Clear(out)], tolerance=0)


def attention(heads, group, offset, width, window=None, extras=False, is_quantized=False):
    cache = ops.Cache(0, (heads - 1 + offset) // group + 1, width, is_quantized, window)
    rope = ops.Rope(tuple(10000.0 ** -np.linspace(0, 1, width // 2)), 1.1, 0.3 * extras, 20)
    queries, out = Buffer("q", heads * width), Buffer("out", heads * width)
    keys, values = Buffer("k", cache.heads * width), Buffer("v", cache.heads * width)
    options = [("bq", "bk", "bv"), ops.HeadNorm("nq", "nk", width - 8, 1e-5)] if extras else []
    sizes = {"bq": queries.width, "bk": keys.width, "bv": keys.width, "nq": width, "nk": width}
    sizes["sinks"] = heads
    weights = {name: normal(size, seed=n) for n, (name, size) in enumerate(sizes.items())}
    program = [
        ops.RopeStore(queries, keys, values, cache, rope, *options),
        ops.Attend(
            queries, cache, group, offset, 2 * width**-0.5, out, "sinks" if extras else None
        ),
    ]
    return program, (queries, keys, values), weights


@given(
    heads=st.integers(1, 7),
    group=st.integers(1, 5),
    offset=st.integers(0, 4),
    width=st.sampled_from([32, 64, 96]),
    lengths=st.lists(st.sampled_from([1, 2, 31, 33, 70]), min_size=1, max_size=4),
    threads=thread_counts,
    window=st.sampled_from([None, 1, 20, 140]),
    extras=st.booleans(),
)
@example(
    heads=2, group=2, offset=1, width=32, lengths=[129, 1], threads=1, window=None, extras=True
)
@example(heads=11, group=11, offset=0, width=32, lengths=[3], threads=1, window=2, extras=False)
def test_attention(backend, heads, group, offset, width, lengths, threads, window, extras):
    """Two sequences on shuffled pages grow unevenly; one then runs again in a single step."""
    program, buffers, weights = attention(heads, group, offset % group, width, window, extras)
    pages = np.random.default_rng(0).permutation(32).reshape(2, 16)
    total = sum(lengths)
    data = {buffer: normal(total, buffer.width, seed=n) for n, buffer in enumerate(buffers)}
    steps = []
    for step, length in enumerate(lengths):
        start = sum(lengths[:step])
        batch = [Segment([0], step, [pages[0]]), Segment([0] * length, start, [pages[1]])]
        rows = [-1 - step % total, *range(start, start + length)]
        steps.append((batch, {buffer: values[rows] for buffer, values in data.items()}))
    steps.append(([Segment([0] * total, 0, [pages[0]])], data))
    # A key that lies between two f16 values may round either way after rope.
    *pieces, whole = check(backend, steps, program, weights, threads, 2e-3)
    np.testing.assert_array_equal(np.concatenate([piece[1:] for piece in pieces]), whole)


@pytest.mark.parametrize(("window", "is_quantized"), [(None, False), (8, False), (None, True)])
def test_a_long_context_has_the_same_bits_in_parts(backend, window, is_quantized):
    """Short steps are split over the context. The last of them straddles two parts."""
    program, buffers, weights = attention(3, 2, 1, 32, window, True, is_quantized)
    data = {buffer: normal(560, buffer.width, seed=n) for n, buffer in enumerate(buffers)}
    spans = (0, 300), (300, 560), (559, 560), (540, 543), (505, 518)
    steps = [
        ([Segment([0] * (b - a), a, [range(31, 13, -1)])], {k: v[a:b] for k, v in data.items()})
        for a, b in spans
    ]
    # As above; and a step of int8 is 16 times one of f16.
    _, whole, *pieces = check(backend, steps, program, weights, 2, 2e-3 * 16**is_quantized)
    for (a, b), piece in zip(spans[2:], pieces, strict=True):
        np.testing.assert_array_equal(piece, whole[a - 300 : b - 300])


def test_two_cache_groups_and_two_ropes_in_one_program(backend):
    """Each layer gives what it gives alone, though its group has page tables of its own."""
    layers, inputs, alone = [], {}, []
    # Two sequences' tables for each group. The windowed group is smaller, and reuses a page.
    tables = [[5, 2, 7], [1, 0, 1]], [[0, 6, 3], [2, 3, 2]]
    spans = (0, 40), (40, 70), (70, 71)

    def run(program, result, groups):
        program, found = ops.Program(tuple(program), result), []
        capacity = Capacity(80, tuple((8, 4)[group] for group in groups), 80, 96)
        reference = Reference(program, {})
        with closing(backend.bind(program, {}, capacity)) as compiled:
            for a, b in spans:
                batch = [Segment([0] * (b - a), a, [own[g] for g in groups]) for own in tables]
                for buffer, values in inputs.items():
                    reference.buffers[buffer] = rows = values[:, a:b].reshape(-1, buffer.width)
                    compiled.write(buffer, rows)
                found.append(compiled.run(batch).copy())
                np.testing.assert_allclose(found[-1], reference.run(batch), 2e-3, 2e-3)
        return np.concatenate(found)

    for group, (width, window, theta) in enumerate([(64, None, 1e6), (32, 8, 1e2)]):
        rope = ops.Rope(tuple(theta ** -np.linspace(0, 1, width // 2)), 1, 0.3 * group, 20)
        q, k, v, out = (Buffer(f"{name}{group}", 2 * width) for name in "qkvo")
        inputs |= {each: normal(2, 71, 2 * width, seed=n) for n, each in enumerate((q, k, v))}
        single, grouped = (
            [ops.RopeStore(q, k, v, cache, rope), ops.Attend(q, cache, 1, 0, width**-0.5, out)]
            for cache in (ops.Cache(group, 2, width, window=window, group=n) for n in (0, group))
        )
        alone.append((out, run(single, out, [group])))
        layers += grouped
    for out, expected in alone:
        np.testing.assert_array_equal(run(layers, out, [0, 1]), expected)


@pytest.mark.parametrize("digits", [4, 6, 30])
def test_the_cache_rounds_as_f16_does_at_any_size(backend, digits):
    program, (queries, keys, values), _ = attention(1, 1, 0, 2048)
    spread = normal(1, 2048) * np.float32(10) ** np.linspace(-9, digits, 2048, dtype=np.float32)
    inputs = {queries: normal(1, 2048), keys: normal(1, 2048), values: spread}
    (out,) = check(backend, [(one_segment(1), inputs)], program, tolerance=0)
    np.testing.assert_allclose(out, spread, 2**-11, np.abs(spread).max() * 2**-38)
    if np.abs(spread).max() <= 65504:
        np.testing.assert_array_equal(out, spread.astype(np.float16))


def test_keys_and_values_beyond_f16_are_attended_to_rightly(backend):
    """A power of two changes the rounding only of subnormals, so small ones give the answer."""
    program, (queries, keys, values), _ = attention(4, 2, 0, 32)
    small = {each: normal(70, each.width, seed=n) for n, each in enumerate((queries, keys, values))}
    large = {queries: small[queries] / 2**20, keys: small[keys] * 2**20}
    large[values] = small[values] * 2**18
    mixed = small | {values: small[values] * np.float32([1, 1e6] * 35)[:, None]}
    steps = [(one_segment(70), inputs) for inputs in (small, large, mixed, small)]
    before, scaled, uneven, after = run_steps(backend, steps, program)
    np.testing.assert_allclose(scaled / 2**18, before, 0, 1e-6)
    np.testing.assert_array_equal(after, before)  # on the pages that had exponents
    reference = Reference(as_program(program), {})
    reference.buffers |= mixed
    np.testing.assert_allclose(uneven, reference.run(one_segment(70)), 2e-3, 2e-3 * 1e6)


def as_program(program):
    return ops.Program(tuple(program), program[-1].out)


def run_steps(backend, steps, program, weights=None):
    results = []
    with closing(
        backend.bind(as_program(program), weights or {}, Capacity(80, (8,), 80, 256))
    ) as compiled:
        for batch, inputs in steps:
            for buffer, values in inputs.items():
                compiled.write(buffer, values)
            results.append(compiled.run(batch).copy())
    return results


def spoiled(inputs, buffer, row, column, value):
    values = inputs[buffer].copy()
    values[row, column] = value
    return inputs | {buffer: values}


NOT_FINITE = np.nan, np.inf, -np.inf, np.uint32(0x7FFFFFFF).view(np.float32)


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("window", [None, 3])
def test_attention_keeps_a_nan_to_the_rows_that_see_it(backend, is_quantized, window):
    """Row 5 is spoiled. A shorter sequence then takes over its page."""
    program, buffers, _ = attention(2, 2, 0, 32, window, is_quantized=is_quantized)
    inputs = {buffer: normal(20, buffer.width, seed=n) for n, buffer in enumerate(buffers)}
    both, later = (
        [Segment([0] * 12, 0, [[1]]), Segment([0] * 8, 0, [[0]])],
        [Segment([0] * 3, 0, [[1]])],
    )
    cases = [(buffer, value) for buffer in buffers for value in NOT_FINITE]
    steps = [(both, inputs)]
    for buffer, value in cases:
        steps += [(both, spoiled(inputs, buffer, 5, 7, value)), (later, inputs)]
    clean, *results = run_steps(backend, steps, program)
    for (buffer, _), found, reused in zip(cases, results[::2], results[1::2], strict=True):
        seeing = [5] if buffer is buffers[0] else list(range(5, 5 + (window or 7)))
        assert np.flatnonzero(~np.isfinite(found).all(axis=1)).tolist() == seeing
        np.testing.assert_array_equal(np.delete(found, seeing, 0), np.delete(clean, seeing, 0))
        np.testing.assert_array_equal(reused, clean[:3])


def check_one_row_is_lost(backend, program, weights, inputs):
    for rows in (3, 11):
        cases = [(b, column, value) for b in inputs for column in (0, 4) for value in NOT_FINITE]
        steps = [inputs, *(spoiled(inputs, b, 1, column, value) for b, column, value in cases)]
        clean, *results = run_steps(
            backend, [(one_segment(rows), s) for s in steps], program, weights
        )
        for found in results:
            assert not np.isfinite(found[1]).any()
            np.testing.assert_array_equal(np.delete(found, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("name", ["f16", "q4_0", "q4_k", "q8_0"])
def test_a_matmul_keeps_a_nan_in_its_row(backend, name):
    x, out = Buffer("x", 64), Buffer("out", 32)
    weights = {role: matrix(FORMATS[name], 32, 64, seed=n) for n, role in enumerate("gu")}
    for op in (ops.Matmul(x, "g", out), ops.GatedMatmul(x, "g", "u", out)):
        check_one_row_is_lost(backend, [op], weights, {x: normal(11, 64)})


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_keeps_a_nan_in_its_row(backend, renormalize):
    x, scores, out = Buffer("x", 64), Buffer("scores", 16), Buffer("out", 64)
    weights = {role: matrix(FORMATS["q4_0"], 5 * 64, 64, seed=n) for n, role in enumerate("gu")}
    weights["d"] = matrix(FORMATS["q4_0"], 5 * 64, 64, 2)
    program = moe(x, scores, out, 64, 5, 3, renormalize, range(5))
    inputs = {x: normal(11, 64), scores: normal(11, 16)}
    check_one_row_is_lost(backend, program, weights, inputs)
    steps = [(one_segment(80), {x: normal(80, 64), scores: np.full((80, 16), np.nan, np.float32)})]
    assert np.isnan(run_steps(backend, steps, program, weights)).all()


@pytest.mark.parametrize(
    "segment",
    [
        Segment([0] * 321, 0, [range(11)]),
        Segment([0], 32, [[0]]),
        Segment([0], 0, [[32]]),
        Segment([0], 0, [[0]], 2),
    ],
)
def test_a_batch_that_would_leave_its_memory_is_refused(backend, segment):
    with pytest.raises(ValueError, match=r"segment|step"):
        check(backend, [([segment], {})], [ops.Clear(Buffer("out", 16))])


@given(
    st.sampled_from(
        [
            SamplingParams(0),
            SamplingParams(0.7),
            SamplingParams(30),
            *(SamplingParams(1, k, 0.9) for k in (1, 128)),
        ]
    ),
    st.sampled_from([16, 800, 5008]),
    st.sampled_from([0, 1, 9]),
    st.integers(0, 2**64),
)
@example(params=SamplingParams(0.7), width=800, digits=1, seed=0)
def test_top_k_filtered_logits_give_the_token_that_all_of_them_give(
    backend, params, width, digits, seed
):
    x, out = Buffer("x", width), Buffer("logits", width, Rows.OUTPUTS)
    logits = (normal(2, width, seed=seed) * np.float32(digits)).round(digits)  # with ties
    requests = [SampleRequest(replace(params, seed=seed), at, 48 + width - 3) for at in (5, 6)]
    program = ops.Program((ops.Copy(x, out),), out)
    with closing(backend.bind(program, {}, Capacity(2, (1,), 2, 32))) as compiled:
        compiled.write(x, logits)
        found = compiled.run_filtered(
            [Segment([0, 0], 0, [[0]], 2)], [request.top_k_filter(48) for request in requests]
        )
    assert isinstance(found, list) or backend.name == "cpu" or digits < 9
    for request, row, own in zip(requests, logits, found, strict=True):
        filtered = own if isinstance(found, list) else request.shortlist(own, 48)
        assert request.result(filtered, None) == request.result(request.shortlist(row, 48), None)
