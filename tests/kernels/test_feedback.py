import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.kernels.feedback import Feedback
from spmd.kernels.format_registry import FORMATS


def correlated(rng, width):
    mixing = rng.standard_normal((width, width)) * np.geomspace(1, 0.02, width)
    mixing *= rng.lognormal(0, 0.5, (width, 1))
    return (mixing @ mixing.T + 1e-3 * np.eye(width)).astype(np.float32)


def gptq(weights, hessian, order, scales, values):
    """The published algorithm, by the inverse Hessian, with given scales and order of columns."""
    left, scales = weights[:, order].astype(float), scales[:, order]
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)].astype(float))).T
    rounded = np.empty_like(left)
    for n, column in enumerate(order):
        choices = scales[:, n, None] * values
        nearest = np.abs(choices - left[:, n, None]).argmin(1)
        rounded[:, column] = choices[range(len(left)), nearest]
        left -= np.outer((left[:, n] - rounded[:, column]) / upper[n, n], upper[n])
    return rounded


@pytest.mark.parametrize("name", ["q2_t", "q3_t", "q4_t", "q5_s", "q4_0"])
@given(st.integers(0, 99), st.lists(st.integers(1, 5), min_size=1, max_size=2))
def test_feedback_is_gptq_and_costs_less_than_weighted_rounding(quantizer, name, seed, spans):
    rng, format = np.random.default_rng(seed), FORMATS[name]
    blocks, width = [correlated(rng, 32 * tiles) for tiles in spans], 32 * sum(spans)
    hessian = np.zeros((width, width), np.float32)
    hessian[: len(blocks[0]), : len(blocks[0])] = blocks[0]
    hessian[-len(blocks[-1]) :, -len(blocks[-1]) :] = blocks[-1]
    weights, feedback = rng.standard_normal((32, width), np.float32) / 50, Feedback.of(blocks)
    weights[3] = 0
    matrix = quantizer.encode(weights, format, 1, feedback)

    values = np.array(format.table or range(-format.zero, format.zero))
    decoded, codes = matrix.decode(), format.unpack(matrix.data[0]).codes
    chosen = values[codes].reshape(32, -1, 32)
    scales = (decoded.reshape(chosen.shape) * chosen).sum(2) / np.maximum((chosen**2).sum(2), 1)
    order = np.concatenate([span.columns for span in feedback.spans])
    expected = gptq(weights, hessian, order, scales.repeat(32, 1), values)
    # A tie may go either way, and the rest of its row then differs too.
    assert np.isclose(decoded, expected, atol=1e-6).all(1).sum() >= 30

    plain = quantizer.encode(weights, format, 1, hessian.diagonal().copy()).decode()
    costs = [np.sum((each - weights) @ hessian * (each - weights)) for each in (decoded, plain)]
    assert costs[0] < 0.5 * costs[1]
    assert not decoded[3].any()


@pytest.mark.parametrize(
    ("name", "lloyd_max"), [("q2_t", 0.1175), ("q3_t", 0.0345), ("q4_t", 0.0095)]
)
def test_tables_beat_the_best_quantiser_with_one_scale(quantizer, name, lloyd_max):
    weights = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    assert np.mean((quantizer.encode(weights, FORMATS[name]).decode() - weights) ** 2) < lloyd_max


@pytest.mark.parametrize("name", ["q4_0", "q3_t"])
def test_weights_too_large_for_a_format_are_refused(quantizer, name):
    feedback = Feedback.of([np.eye(32, dtype=np.float32)])
    with pytest.raises(FloatingPointError):
        quantizer.encode(np.full((16, 32), 1e12, np.float32), FORMATS[name], 1, feedback)
