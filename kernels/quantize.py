"""Quantising float weights, with each block's scale found by search."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.cpu.abi import FEEDBACK_TRIALS, SEARCH_TRIALS, FeedbackArgs, ScaleSearchArgs
from spmd.kernels.feedback import Feedback
from spmd.kernels.formats import (
    BLOCK,
    LANES,
    Bytes,
    Codes,
    FloatFormat,
    Floats,
    IntegerFormat,
    Matrix,
    WeightFormat,
    in_lanes,
    in_rows,
)
from spmd.kernels.runtime.abi import Kernel, KernelFunction, pointer, record
from spmd.kernels.runtime.compiler import Compiler

# What errors cost: the mean square of each column's input, or all that error feedback needs.
Weighting = Floats | Feedback | None
HEADROOM = 1.5  # feedback may make a block's peak so much larger before its scale is capped
F16_FACTOR = 1023  # up to so many times a power of two is exact in f16


class Quantizer:
    """Threads may share one. Its kernels are loaded only if some weights need them."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self._lock = compiler, threading.Lock()
        self._kernels: dict[Kernel, Any] = {}

    def encode(
        self, weights: Floats, format: WeightFormat, panels: int = 1, weighting: Weighting = None
    ) -> Matrix:
        """Returns the weights in a format. Raises FloatingPointError if they are too large."""
        if weighting is None:
            weighting = np.ones(weights.shape[1], np.float32)
        with np.errstate(over="raise"):
            if isinstance(format, FloatFormat):
                return Matrix.pack(format, weights, panels)
            assert not format.has_minimum and format.scales == 1, "we only read these from GGUF"
            if isinstance(weighting, Feedback):
                return Matrix.pack(format, self._with_feedback(weights, format, weighting), panels)
            return Matrix.pack(format, self._to_nearest(weights, format, weighting), panels)

    def _run(self, module: str, format: IntegerFormat, fields: tuple[Any, ...], tasks: int) -> None:
        kernel = Kernel(f"spmd.kernels.cpu.native.{module}:search", (len(format.table),))
        with self._lock:
            if kernel not in self._kernels:
                self._kernels[kernel] = KernelFunction(self.compiler.load([kernel])[kernel])
        args, scratch = record(fields), np.empty((8, BLOCK, LANES), np.float32)
        self._kernels[kernel](pointer(args), 0, tasks, pointer(scratch))

    def _to_nearest(self, weights: Floats, format: IntegerFormat, importance: Floats) -> Codes:
        blocks = np.ascontiguousarray(weights).reshape(len(weights), -1, BLOCK)
        best = np.empty((*blocks.shape[:2], 1), np.float32)
        table, peaks = _table(format), _search_peaks(format)
        trials = format.zero, pointer(table), pointer(peaks)
        inputs = pointer(blocks), pointer(importance), best.shape[1]
        args = ScaleSearchArgs(*inputs, pointer(best), *trials)
        self._run("scale_search", format, args, best.size // LANES)

        if format.has_supers:
            supers, units = _super_scales(best, format.super_tiles)
            factors = np.rint(best / units).astype(np.int8)
            scales = factors * units
        else:
            supers, factors = None, best.astype(np.float16)
            scales = factors.astype(np.float32)
        values = np.divide(blocks, np.where(scales == 0, np.inf, scales), dtype=np.float32)
        return Codes(_nearest_codes(values, format).reshape(weights.shape), factors, supers)

    def _with_feedback(self, weights: Floats, format: IntegerFormat, feedback: Feedback) -> Codes:
        lanes = in_lanes(weights)
        sizes = in_rows(np.abs(lanes).reshape(len(lanes), -1, BLOCK, LANES).max(2))[..., None]
        largest = sizes * np.float32(HEADROOM / format.zero)
        if format.has_supers:
            (supers, units), limit = _super_scales(largest, format.super_tiles), 127
        else:
            exponents = np.ceil(np.log2(np.maximum(largest / F16_FACTOR, 2.0**-24)))
            supers, units, limit = None, np.exp2(exponents), F16_FACTOR
        table, peaks = _table(format), _both_ends(format, FEEDBACK_TRIALS)
        codes, factors = np.empty(lanes.shape, np.uint8), np.empty_like(units)
        for columns, gains in feedback.spans:
            tiles = columns[::BLOCK] // BLOCK
            errors, own_units = lanes.take(columns, 1), in_lanes(units[:, tiles])
            values, found = np.empty_like(errors), np.empty_like(own_units)
            inputs = pointer(errors), len(tiles), pointer(gains), pointer(own_units), limit
            trials = format.zero, pointer(table), pointer(peaks)
            args = FeedbackArgs(*inputs, pointer(found), pointer(values), *trials)
            self._run("feedback_search", format, args, len(lanes))
            codes[:, columns], factors[:, tiles] = _nearest_codes(values, format), in_rows(found)
        if format.has_supers:
            return Codes(in_rows(codes), factors.astype(np.int8), supers)
        return Codes(in_rows(codes), (factors * units).astype(np.float16))


def _table(format: IntegerFormat) -> Floats:
    """The table's values, which must ascend, and then the midpoints between them."""
    values = np.array(format.table, np.float32)
    return np.concatenate([values, (values[1:] + values[:-1]) / 2])


def _nearest_codes(values: Floats, format: IntegerFormat) -> Bytes:
    """It overwrites `values`."""
    if format.table:
        codes = np.zeros(values.shape, np.uint8)
        for midpoint in _table(format)[len(format.table) :]:
            codes += (values > midpoint).view(np.uint8)
        return codes
    values += format.zero + 0.5
    return values.clip(0, 2**format.bits - 1, out=values).astype(np.uint8)


def _search_peaks(format: IntegerFormat) -> Floats:
    """Values reach further below zero than above, so a block's peak is given that end."""
    if format.table:
        return _both_ends(format, SEARCH_TRIALS)
    steps = np.arange(SEARCH_TRIALS) - 12  # from a little inside the range to past it
    return (-format.zero - steps * (0.1 + format.zero / 200)).astype(np.float32)


def _both_ends(format: IntegerFormat, trials: int) -> Floats:
    """Values around the lowest and the highest. With fewer bits, it pays to clip a peak more."""
    steps = 2**format.code_bits
    ends = format.table or (-format.zero, format.zero - 1)
    reach = 1 - 0.4 / steps**0.5, 1 + 3 / steps
    low, high = np.geomspace(*reach, trials - trials // 3), np.geomspace(*reach, trials // 3)
    return np.concatenate([ends[0] * low, ends[-1] * high], dtype=np.float32)


def _super_scales(scales: Floats, tiles: int) -> tuple[NDArray[np.float16], Floats]:
    """Returns them for each super-block, and again for each tile."""
    starts = range(0, scales.shape[1], tiles)
    smallest = np.maximum.reduceat(np.abs(scales), starts, axis=1) / 127
    # Rounded up, so that every scale still fits in an int8 and none is divided by zero.
    supers = np.nextafter(smallest.astype(np.float16), np.float16(np.inf))
    return supers, supers.repeat(tiles, 1)[:, : scales.shape[1]].astype(np.float32)
