"""The ops of recurrent layers against the NumPy reference, on every backend that can run here."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT, Capacity, Segment, StateSlots
from spmd.kernels.ops import Buffer
from spmd.kernels.reference import Reference
from support import backends

CAPACITY = Capacity(96, (4,), 96, 128, sequences=3, snapshots=2)


@pytest.fixture(scope="module", params=backends.NAMES)
def backend(request):
    backend = backends.backend_named(request.param)
    return replace(backend, threads=2) if backend.name == "cpu" else backend


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def segment(start, stop, drafts=0, **slots):
    """Its tokens are the rows of a table of inputs."""
    return Segment(range(start, stop), start, [range(4)], 1, drafts, StateSlots(**slots))


def run(backend, program, weights, inputs, steps):
    """Returns each step's result, which must be the reference's."""
    reference, results = Reference(program, weights), []
    with closing(backend.bind(program, weights, CAPACITY)) as compiled:
        for batch in steps:
            rows = [token for each in batch for token in each.tokens]
            for buffer, values in inputs.items():
                compiled.write(buffer, values[rows])
                reference.buffers[buffer] = values[rows]
            results.append(compiled.run(batch).copy())
            np.testing.assert_allclose(results[-1], reference.run(batch), 2e-5, 2e-5)
    return results


def delta_layer(heads=4, group=3, first=2, key_width=32, value_width=64, taps=4, by_channel=False):
    """A rank's convolutions and delta rule, whose value heads start at `first`."""
    key_heads = (first + heads - 1) // group - first // group + 1
    queries, keys = (Buffer(name, key_heads * key_width) for name in "qk")
    values, out = (Buffer(name, heads * value_width) for name in "vo")
    decay, beta = Buffer("decay", heads * key_width if by_channel else 16), Buffer("beta", 16)
    convolved = {queries: key_width, keys: key_width, values: value_width}
    shape = key_width, value_width, group, first % group, first, by_channel, 0.7
    program = (
        ops.Decay(decay, "bias", "rate"),
        *(ops.CausalConv(x, x.name, width, taps) for x, width in convolved.items()),
        ops.DeltaRule("state", queries, keys, values, decay, beta, *shape, out),
    )
    weights = {x.name: normal(x.width * taps, seed=n) for n, x in enumerate(convolved)}
    weights |= {"bias": normal(decay.width), "rate": -np.exp(2 * normal(decay.width, seed=1) - 2)}
    inputs = {x: normal(200, x.width, seed=n) for n, x in enumerate((*convolved, decay, beta))}
    return ops.Program(program, out), weights, inputs


@settings(max_examples=10)
@given(
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(0, 4),
    st.sampled_from([32, 128]),
    st.sampled_from([32, 64]),
    st.sampled_from([2, 4]),
    st.booleans(),
)
@example(heads=2, group=2, first=1, keys=128, values=128, taps=4, by_channel=False)
@example(heads=3, group=1, first=2, keys=32, values=96, taps=2, by_channel=True)
def test_a_row_keeps_its_bits_however_its_sequence_is_cut(
    backend, heads, group, first, keys, values, taps, by_channel
):
    steps = [
        [segment(0, 12)],
        [segment(0, 1, slot=1), segment(0, 7, slot=2)],
        [segment(7, 12, slot=2), segment(1, 2, slot=1), segment(0, 3)],
    ]
    layer = delta_layer(heads, group, first, keys, values, taps, by_channel)
    whole, *parts = run(backend, *layer, steps)
    for batch, part in zip(steps[1:], parts, strict=True):
        np.testing.assert_array_equal(part, whole[[n for each in batch for n in each.tokens]])


@pytest.mark.parametrize("by_channel", [False, True])
def test_only_accepted_drafts_reach_the_state(backend, by_channel):
    def guess(start, committed, right, wrong, accepted):
        tokens = [*range(start, start + committed + right), *range(150, 150 + wrong)]
        own = segment(start, 0, right + wrong, slot=1, accepted=accepted)
        return [own._replace(tokens=tokens)]

    rounds = [(0, 2, 2, 1, 0), (4, 1, 0, 3, 2), (5, 0, 1, 1, 0), (6, 1, MAX_DRAFT, 0, 1)]
    rounds += [(7 + MAX_DRAFT, 3, 0, 0, MAX_DRAFT)]
    steps = [[segment(0, 10 + MAX_DRAFT)], *(guess(*each) for each in rounds)]
    whole, *parts = run(backend, *delta_layer(by_channel=by_channel), steps)
    for (start, committed, right, *_), part in zip(rounds, parts, strict=True):
        np.testing.assert_array_equal(part[: committed + right], whole[start:][: committed + right])


def test_a_sequence_goes_on_from_a_snapshot(backend):
    steps = [
        [segment(0, 14)],
        [segment(0, 10, drafts=3, snapshots=((2, 3), (9, 4)))],  # the second follows a draft row
        [
            segment(2, 6, slot=1, source=3),
            segment(9, 11, slot=2, source=4),
            segment(2, 3, source=3),
        ],
        [segment(11, 14, slot=2), segment(9, 10, slot=1, source=4)],
    ]
    whole, *parts = run(backend, *delta_layer(), steps)
    for batch, part in zip(steps[1:], parts, strict=True):
        np.testing.assert_array_equal(part, whole[[n for each in batch for n in each.tokens]])


def test_a_slot_forgets_a_sequence_that_overflowed(backend):
    program, weights, inputs = delta_layer()
    with closing(backend.bind(program, weights, CAPACITY)) as compiled:
        for factor, is_finite in ((np.float32("nan"), False), (1, True)):
            for buffer, values in inputs.items():
                compiled.write(buffer, values[:5] * factor)
            assert np.isfinite(compiled.run([segment(0, 5)])).all() == is_finite


@pytest.mark.parametrize(
    "batch",
    [
        [segment(0, 1), segment(0, 1)],
        [segment(0, 1, slot=3)],
        [segment(1, 2, source=1)],
        [segment(1, 2, source=5)],
        [segment(1, 2, accepted=MAX_DRAFT + 1)],
        [segment(0, 20, drafts=MAX_DRAFT + 1)],
        [segment(0, 2, snapshots=((1, 1),))],
        [segment(0, 2, snapshots=((1, 3),)), segment(4, 5, slot=1, source=3)],
    ],
)
def test_a_batch_that_misuses_slots_is_refused(batch):
    program, weights, _ = delta_layer()
    bound = backends.backend_named("cpu").bind(program, weights, CAPACITY)
    with closing(bound), pytest.raises(ValueError, match=r"slot|draft"):
        bound.run(batch)


def test_decay_is_precise_near_one_and_at_any_input(backend):
    """A head that remembers for 10,000 tokens needs the small side of softplus."""
    x = Buffer("x", 32)
    values = np.float32([np.linspace(-30, 30, 32), np.linspace(-3, 3, 32), [-1e30, 1e30] * 16])
    rate = -np.float32(1 / np.logaddexp(0, values[0]))  # so that the first row gives 1 / e
    weights = {"bias": np.zeros(32, np.float32), "rate": rate}
    program = ops.Program((ops.Decay(x, "bias", "rate"),), x)
    with np.errstate(over="ignore"):
        (result,) = run(backend, program, weights, {x: values}, [[segment(0, 3)]])
    np.testing.assert_allclose(result[0], np.exp(-1), rtol=2e-6)


@pytest.mark.parametrize("is_per_row", [False, True])
def test_sigmoid_gate(backend, is_per_row):
    x, gate = Buffer("x", 80), Buffer("gate", 16 if is_per_row else 80)
    inputs = {x: normal(9, 80), gate: normal(9, gate.width, seed=1) ** 7}
    run(
        backend,
        ops.Program((ops.SigmoidGate(x, gate, is_per_row),), x),
        {},
        inputs,
        [[segment(0, 9)]],
    )


def test_gated_norm(backend):
    x, gate = Buffer("x", 192), Buffer("gate", 192)
    program = ops.Program((ops.GatedNorm(x, gate, "w", 64, 56, 0.1),), x)
    inputs = {x: normal(9, 192), gate: normal(9, 192, seed=1) ** 3}
    run(backend, program, {"w": normal(64)}, inputs, [[segment(0, 9)]])
