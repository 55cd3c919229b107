import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import IntegerFormat, Matrix
from support.matrices import TESTED_FORMATS, random_codes

INTEGER_FORMATS = [
    name for name, format in TESTED_FORMATS.items() if isinstance(format, IntegerFormat)
]


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 5))
def test_tiles_keep_every_code_and_factor(name, strips, panels, run):
    format = FORMATS[name]
    codes = random_codes(format, 16 * strips, 32 * panels * run)
    np.testing.assert_array_equal(Matrix.pack(format, codes, panels).decode(), format.decode(codes))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_floats_round_to_nearest(quantizer, name, dtype):
    weights = np.random.default_rng(0).standard_normal((32, 2048), np.float32)
    weights[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties in bf16
    decoded = quantizer.encode(weights, FORMATS[name]).decode()
    np.testing.assert_array_equal(decoded, weights.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", ["q4_0", "q8_0", "q4_s", "q5_s", "q6_s"])
@given(st.integers(4, 20), st.sampled_from([3e-3, 1, 100]))
def test_searched_scales_beat_those_that_just_fit_the_peak(quantizer, name, blocks, size):
    format = FORMATS[name]
    weights = np.random.default_rng(blocks).standard_normal((32, 32 * blocks), np.float32) * size
    weights[3] = 0
    decoded = quantizer.encode(weights, format).decode()
    rows = np.delete(weights, 3, axis=0).reshape(-1, 32)
    steps = np.abs(rows).max(1, keepdims=True) / (format.zero - 1)
    assert np.sum((decoded - weights) ** 2) < 0.85 * np.sum(
        (np.rint(rows / steps) * steps - rows) ** 2
    )
    assert not decoded[3].any()


@pytest.mark.parametrize("name", ["f16", "q4_0", "q4_s"])
@pytest.mark.parametrize("size", [1e9, 1e30])
def test_weights_too_large_for_a_format_are_refused(quantizer, name, size):
    with pytest.raises(FloatingPointError):
        quantizer.encode(np.full((16, 32), size, np.float32), FORMATS[name])
