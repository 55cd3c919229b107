import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.kernels.formats import BF16, F16, Q4_0, Q8_0, Codes, Matrix
from spmd.kernels.quantize import encode


@given(st.sampled_from([Q4_0, Q8_0]), st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))
def test_tiles_keep_every_code_and_scale(format, strips, panels, run):
    rng = np.random.default_rng(strips)
    codes = rng.integers(0, 2**format.bits, (16 * strips, 32 * panels * run), np.uint8)
    scales = rng.standard_normal((16 * strips, panels * run)).astype(np.float16)
    matrix = Matrix.from_strips(format, format.pack(Codes(codes, scales)), panels)
    expected = (codes - np.float32(format.zero)) * scales.repeat(32, axis=1)
    np.testing.assert_array_equal(matrix.decode(), expected)


@pytest.mark.parametrize(("format", "dtype"), [(F16, np.float16), (BF16, ml_dtypes.bfloat16)])
def test_floats_round_to_nearest(format, dtype):
    weights = np.random.default_rng(0).standard_normal((32, 2048), np.float32)
    weights[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties in bf16
    decoded = format.decode(encode(weights, format))
    np.testing.assert_array_equal(decoded, weights.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("format", [Q4_0, Q8_0], ids=lambda format: format.name)
def test_quantising_errs_by_at_most_a_step(format):
    weights = np.random.default_rng(0).standard_normal((16, 320), np.float32)
    weights[3] = 0
    error = np.abs(format.decode(encode(weights, format)) - weights).reshape(-1, 32)
    step = np.abs(weights).reshape(-1, 32).max(1, keepdims=True) / format.zero
    assert (error <= 1.1 * step).all()
    assert error.mean() < 0.27 * step.mean()


@pytest.mark.parametrize("format", [F16, Q4_0], ids=lambda format: format.name)
def test_weights_too_large_for_a_format_are_refused(format):
    with pytest.raises(FloatingPointError):
        encode(np.full((16, 32), 1e7, np.float32), format)
