"""Running ops on a backend beside the NumPy reference."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.formats import IntegerFormat, Matrix
from spmd.kernels.reference import Reference
from support.matrices import random_codes


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrix(format, rows, columns, panels=1, seed=1):
    if isinstance(format, IntegerFormat):
        return Matrix.pack(format, random_codes(format, rows, columns, seed), panels)
    return Matrix.pack(format, normal(rows, columns, seed=seed) * np.float32(columns**-0.5), panels)


def one_segment(rows):
    return [Segment(range(rows), 0, [range(8)])]


def check(backend, steps, program, weights=None, threads=1, tolerance=2e-5):
    """Runs (batch, input buffers) steps on both backends; returns the compiled one's results."""
    program = ops.Program(tuple(program), program[-1].out)
    reference = Reference(program, weights or {})
    backend = replace(backend, threads=threads) if backend.name == "cpu" else backend
    results, result = [], program.result
    with closing(backend.bind(program, weights or {}, Capacity(320, (32,), 320, 1024))) as compiled:
        for batch, inputs in steps:
            compiled.write(result, np.full((320, result.width), np.nan, np.float32))
            for buffer, values in inputs.items():
                compiled.write(buffer, values)
                reference.buffers[buffer] = values
            results.append(compiled.run(batch).copy())
            np.testing.assert_allclose(results[-1], reference.run(batch), tolerance, tolerance)
    return results
