"""Quantising float weights, with each block's scale found by search."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.cpu.abi import ScaleSearchArgs
from spmd.kernels.formats import (
    BLOCK,
    LANES,
    Codes,
    FloatFormat,
    Floats,
    IntegerFormat,
    Matrix,
    WeightFormat,
)
from spmd.kernels.runtime.abi import Kernel, KernelFunction, pointer, record
from spmd.kernels.runtime.compiler import Compiler

SEARCH = Kernel("spmd.kernels.cpu.native.scale_search:search")


class Quantizer:
    """Threads may share one. Its kernel is loaded only if some weights need it."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._lock = compiler, threading.Lock()
        self._kernel: Any = None

    def encode(
        self,
        weights: Floats,
        format: WeightFormat,
        panels: int = 1,
        importance: Floats | None = None,
    ) -> Matrix:
        """Returns the weights in a format. Raises FloatingPointError if they are too large for it.

        `importance` weighs each column's error.
        """
        if importance is None:
            importance = np.ones(weights.shape[1], np.float32)
        with np.errstate(over="raise"):
            if isinstance(format, FloatFormat):
                return Matrix.pack(format, weights, panels)
            return Matrix.pack(format, self._quantize(weights, format, importance), panels)

    def _quantize(self, weights: Floats, format: IntegerFormat, importance: Floats) -> Codes:
        assert not format.has_minimum and format.scales == 1, "we only read these from GGUF"
        blocks = np.ascontiguousarray(weights).reshape(len(weights), -1, BLOCK)
        best = np.empty((*blocks.shape[:2], 1), np.float32)
        args = record(
            ScaleSearchArgs(
                pointer(blocks), pointer(importance), best.shape[1], pointer(best), format.zero
            )
        )
        scratch = np.empty((2, BLOCK, LANES), np.float32)
        with self._lock:
            self._kernel = self._kernel or KernelFunction(self._compiler.load([SEARCH])[SEARCH])
        self._kernel(pointer(args), 0, best.size // LANES, pointer(scratch))

        if format.has_supers:
            supers = _super_scales(best, format.super_tiles)
            units = supers.repeat(format.super_tiles, 1)[:, : best.shape[1]].astype(np.float32)
            factors = np.rint(best / units).astype(np.int8)
            scales = factors * units
        else:
            supers, factors = None, best.astype(np.float16)
            scales = factors.astype(np.float32)
        codes = blocks / np.where(scales == 0, np.inf, scales).astype(np.float32)
        codes += format.zero + 0.5
        codes.clip(0, 2**format.bits - 1, out=codes)
        return Codes(codes.astype(np.uint8).reshape(weights.shape), factors, supers)


def _super_scales(scales: Floats, tiles: int) -> NDArray[np.float16]:
    starts = range(0, scales.shape[1], tiles)
    smallest = np.maximum.reduceat(np.abs(scales), starts, axis=1) / 127
    # Rounded up, so that every scale still fits in an int8 and none is divided by zero.
    supers: NDArray[np.float16] = np.nextafter(smallest.astype(np.float16), np.float16(np.inf))
    return supers
