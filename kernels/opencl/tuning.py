"""Finding a device's fastest shapes, by timing a layer of random weights."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Executable, Segment, Weights
from spmd.kernels.errors import BackendError
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import BLOCK, Codes, Floats, Matrix
from spmd.kernels.opencl.checks import check_close
from spmd.kernels.opencl.devices import DeviceInfo
from spmd.kernels.opencl.shapes import DOTS, ON_GPU, ON_PROCESSOR, Shapes
from spmd.kernels.reference import Reference

Bind = Callable[[Shapes, ops.Program, Weights, Capacity], Executable]
HEAD, CHECKED_WIDTH, DEPTH = 64, 256, 512
# The width of the timed layer and the rows of its prefill. The first leaves a large card idle.
SMALL_LOAD, LARGE_LOAD = (2048, 64), (4096, 512)
LARGE_CARD_SECONDS = 5e-3  # for the small load
CAPACITY = Capacity(512, (32,), 64, 1024)
ROPE = ops.Rope(tuple(1e4 ** -np.linspace(0, 1, HEAD // 2)))
GAIN = 0.97  # a shape must be this much faster to replace another


def tune(info: DeviceInfo, bind: Bind) -> Shapes:
    """Returns the fastest shapes, found a few fields at a time.

    Shapes that do not build, or that change any bit of a result, are skipped.
    """
    best = ON_GPU if info.is_gpu else ON_PROCESSOR
    checked, timed, (_, prefill) = _layer(CHECKED_WIDTH), _layer(SMALL_LOAD[0]), SMALL_LOAD
    expected = _results(bind(best, *checked, CAPACITY))
    check_close(info, expected, _steps(Reference(*checked).run))
    if info.is_gpu and _seconds(bind(best, *timed, CAPACITY), prefill) < LARGE_CARD_SECONDS:
        timed, prefill = _layer(LARGE_LOAD[0]), LARGE_LOAD[1]
    for fields, choices, rows in _choices(info, prefill):
        to_beat = _seconds(bind(best, *timed, CAPACITY), rows)
        for values in choices:
            shapes = best._replace(**dict(zip(fields.split(), values, strict=True)))
            with suppress(BackendError):
                if (
                    shapes != best
                    and (_results(bind(shapes, *checked, CAPACITY)) == expected).all()
                ):
                    seconds = _seconds(bind(shapes, *timed, CAPACITY), rows)
                    if seconds < GAIN * to_beat:
                        best, to_beat = shapes, seconds
    return best


def _choices(info: DeviceInfo, prefill: int) -> Iterator[tuple[str, list[tuple[Any, ...]], int]]:
    """Yields some fields of `Shapes`, the values to try, and the rows to time them on."""
    if not info.is_gpu:
        yield "gemv_lanes", [(8,)], 1
        return
    dots = [(dot,) for dot, needs in DOTS.items() if needs in (None, *info.extensions)]
    yield "dot", dots, prefill
    yield "gemv_lanes gemv_group", [(4, 128), (2, 256), (1, 256)], 1
    yield "gemv_unroll", [(4,)], 1
    yield "prefetches", [(DOTS["nvidia"] in info.extensions,)], 1
    yield "gemm_lanes gemm_rows gemm_group", [(4, 4, 128), (4, 8, 128), (2, 16, 256)], prefill
    yield "group", [(256,)], 1
    for rows in (4, 16, 32):
        yield "max_gemv_rows", [(rows,)], max(rows, 8)


def _layer(width: int) -> tuple[ops.Program, Weights]:
    rng, cache = np.random.default_rng(0), ops.Cache(0, width // HEAD // 4, HEAD)
    x, normed, queries, attended, out = (ops.Buffer(name, width) for name in "xnqmo")
    keys, values = (ops.Buffer(name, width // 4) for name in "kv")
    inner = ops.Buffer("inner", 4 * width)
    result = ops.Buffer("result", CHECKED_WIDTH, ops.Rows.OUTPUTS)  # so that little is copied back

    def matrix(out: ops.Buffer, x: ops.Buffer) -> Matrix:
        rows = CHECKED_WIDTH // 4  # they repeat
        scales = rng.uniform(-0.3, 0.3, (rows, x.width // BLOCK, 1)) * x.width**-0.5
        codes = Codes(rng.integers(0, 16, (rows, x.width), np.uint8), scales.astype(np.float16))
        some = Matrix.pack(FORMATS["q4_0"], codes)
        return Matrix(some.format, np.tile(some.data, (1, out.width // rows, 1)))

    program: tuple[ops.Op, ...] = (
        ops.Embed("q", 0, x),
        ops.AddNorm(x, None, "norm", 1e-5, normed),
        *(ops.Matmul(normed, each.name, each) for each in (queries, keys, values)),
        ops.RopeStore(queries, keys, values, cache, ROPE),
        ops.Attend(queries, cache, 4, 0, HEAD**-0.5, attended),
        ops.AddNorm(x, attended, "norm", 1e-5, normed),
        ops.GatedMatmul(normed, "gate", "up", inner),
        ops.Matmul(inner, "down", out),
        ops.Copy(out, result),
    )
    weights = {each.name: matrix(each, normed) for each in (queries, keys, values)}
    weights |= {"gate": matrix(inner, x), "up": matrix(inner, x), "down": matrix(x, inner)}
    return ops.Program(program, result), weights | {"norm": np.ones(width, np.float32)}


def _steps(run: Callable[[list[Segment]], Floats]) -> Floats:
    spans = (0, 40), (40, 43), (43, 44)
    return np.concatenate(
        [run([Segment(range(a, b), a, [[1, 0]], b - a)]).copy() for a, b in spans]
    )


def _results(executable: Executable) -> Floats:
    with closing(executable):
        return _steps(executable.run)


def _seconds(executable: Executable, rows: int) -> float:
    batch, times = [Segment([0] * rows, DEPTH * (rows == 1), [range(32)])], list[float]()
    with closing(executable):
        executable.run(batch)
        while len(times) < 3 or sum(times) < 0.1:
            executable.run(batch)
            times.append(np.ptp(executable.timeline.clock) / 1e9)
    return float(np.median(times))
