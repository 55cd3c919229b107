"""Rounding float weights into a weight format."""

import numpy as np

from spmd.kernels.formats import (
    BLOCK,
    Bytes,
    Codes,
    FloatFormat,
    Floats,
    IntegerFormat,
    WeightFormat,
)


def encode(weights: Floats, format: WeightFormat) -> Bytes:
    """[rows, columns] as [strips, bytes]. Raises FloatingPointError if a weight does not fit."""
    with np.errstate(over="raise"):
        if isinstance(format, FloatFormat):
            return format.pack(weights)
        return format.pack(_round_to_nearest(weights, format))


def _round_to_nearest(weights: Floats, format: IntegerFormat) -> Codes:
    blocks = weights.reshape(len(weights), -1, BLOCK)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    # Codes reach one step further below zero than above, so the peak is given that end.
    scales = (peak / -format.zero).astype(np.float16)
    steps = np.where(scales == 0, 1, scales).astype(np.float32)
    codes = np.rint(blocks / steps + format.zero).clip(0, 2**format.bits - 1)
    return Codes(codes.astype(np.uint8).reshape(weights.shape), scales[..., 0])
