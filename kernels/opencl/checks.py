"""Checks of a driver against the NumPy reference, before a model relies on it.

Drivers go wrong in single variants of a kernel. So each variant that a model compiles to is run in
a small program, with as many rows as choose each of its kernels.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import (
    Capacity,
    Executable,
    Segment,
    StateSlots,
    TopKFilter,
    Weights,
)
from spmd.kernels.errors import BackendError
from spmd.kernels.formats import BLOCK, LANES, Floats, Matrix, WeightFormat
from spmd.kernels.opencl.devices import DeviceInfo
from spmd.kernels.reference import Reference

Bind = Callable[[ops.Program, Weights, Capacity], Executable]
CAPACITY = Capacity(130, (5,), 1, 160, snapshots=1)
COLUMNS, OUTPUTS = 34 * BLOCK, 18 * LANES  # more than one tile in a slice, and wide enough for GEMM
SAMPLED_TILES = 101  # a prime, so that repeating them makes no two strips alike


def _steps(*spans: tuple[int, int]) -> list[Segment]:
    return [Segment(range(stop - start), start, [[3, 1, 4, 0, 2]]) for start, stop in spans]


MATMUL_STEPS = _steps((0, 1), (0, 3), (0, 40))
ATTENTION_STEPS = _steps((0, 130), (130, 131))
SPLIT_CACHE_STEPS = [each._replace(page_tables=[range(5)]) for each in ATTENTION_STEPS]
RECURRENT_STEPS = (
    Segment([0] * 4, 0, [[0]], 1, 2, StateSlots(snapshots=((1, 1),))),
    Segment([0], 3, [[0]], 1, 0, StateSlots(accepted=1)),
    Segment([0], 1, [[0]], 1, 0, StateSlots(source=1)),
)


class Trial(NamedTuple):
    ops: tuple[ops.Op, ...]
    weights: Weights
    inputs: Sequence[ops.Buffer]
    result: ops.Buffer
    steps: Sequence[Segment] = MATMUL_STEPS


def check_close(info: DeviceInfo, found: Floats, expected: Floats) -> None:
    """A damaged model file is no fault of the driver's."""
    error, size = np.abs(found - expected).max(), np.abs(expected).max()
    if np.isfinite(size) and not error <= 0.05 * size:
        raise BackendError(f"{info.identity} computes wrong results; try a newer driver")


class Checker:
    def __init__(self, info: DeviceInfo, bind: Bind) -> None:
        self._info, self._bind, self._passed = info, bind, set[Hashable]()

    def check(
        self, model: ops.Program, weights: Weights, formats: Mapping[str, WeightFormat]
    ) -> None:
        """`formats` are those of the model's matrices."""
        for variant, make_trial in _variants(model, weights, formats):
            if variant not in self._passed:
                with np.errstate(all="ignore"):
                    self._run(make_trial())
                self._passed.add(variant)

    def _run(self, trial: Trial) -> None:
        program, rng = ops.Program(trial.ops, trial.result), np.random.default_rng(0)
        reference = Reference(program, trial.weights)
        with closing(self._bind(program, trial.weights, CAPACITY)) as executable:
            for segment in trial.steps:
                for buffer in trial.inputs:
                    values = rng.standard_normal((len(segment.tokens), buffer.width), np.float32)
                    reference.buffers[buffer] = values
                    executable.write(buffer, values)
                expected = reference.run([segment])
                if trial.result.rows is ops.Rows.OUTPUTS:
                    check_close(self._info, _best_logit(executable, segment), expected.max(1))
                else:
                    check_close(self._info, executable.run([segment]), expected)


def _best_logit(executable: Executable, segment: Segment) -> Floats:
    (found,) = executable.run_filtered([segment], [TopKFilter(0, COLUMNS, 1, 0, 0, 0)])
    logits = found if isinstance(found, np.ndarray) else found.logits
    return np.array([logits.max(initial=-np.inf)])


def _variants(
    model: ops.Program, weights: Weights, formats: Mapping[str, WeightFormat]
) -> Iterator[tuple[Hashable, Callable[[], Trial]]]:
    """Yields what each variant is compiled for, and a function that makes its trial."""
    taps = frozenset(op.taps for op in model.ops if isinstance(op, ops.CausalConv))
    if model.result.width and model.result.rows is ops.Rows.OUTPUTS:
        yield "top-k", _top_k
    for op in model.ops:
        match op:
            case ops.Attend(cache=cache):
                shape = cache.head_width, cache.latent_width, cache.is_quantized, cache.shard
                yield ("attention", shape), partial(_attention, *shape)
            case ops.DeltaRule():
                rule = op.key_width, op.decays_per_channel, taps
                yield ("delta rule", rule), partial(_recurrence, *rule)
        for name, trial in _matrices_of(op):
            if name in formats:  # a rank may hold none of a layer's experts
                yield (trial, formats[name]), partial(trial, partial(_sample, weights, name))


Sample = Callable[[int, int], Matrix]


def _matrices_of(op: ops.Op) -> list[tuple[str, Callable[[Sample], Trial]]]:
    match op:
        case ops.Embed():
            return [(op.table, _embed)]
        case ops.Matmul():
            return [(op.weight, _dense)]
        case ops.GatedMatmul():
            return [(op.gate, _dense), (op.up, _dense)]
        case ops.ExpertGatedMatmul():
            return [(op.gate, _experts), (op.up, _experts)]
        case ops.ExpertMatmul() | ops.HeadMatmul():
            return [(op.weight, _experts)]
    return []


def _sample(weights: Weights, name: str, rows: int, columns: int) -> Matrix:
    """Returns a matrix made of the first tiles of a real one, which are valid in any format."""
    real = weights[name]
    assert isinstance(real, Matrix)
    format, strips, tiles = real.format, rows // LANES, columns // BLOCK
    some = real.data[0, :SAMPLED_TILES].reshape(-1, format.tile_bytes)[:SAMPLED_TILES]
    data = np.resize(some, (1, strips, tiles * format.tile_bytes))
    if real.supers is None:
        return Matrix(format, data)
    shape = strips, -(-tiles // format.super_tiles), format.super_bytes
    return Matrix(format, data, np.resize(real.supers[:3], shape))


def _embed(sample: Sample) -> Trial:
    out = ops.Buffer("out", 2 * BLOCK)
    return Trial((ops.Embed("table", 0, out),), {"table": sample(48, out.width)}, [], out)


def _dense(sample: Sample) -> Trial:
    x, branch, normed = (ops.Buffer(name, COLUMNS) for name in "xbn")
    out = ops.Buffer("out", OUTPUTS)
    program = ops.AddNorm(x, branch, "norm", 1e-5, normed), ops.GatedMatmul(normed, "w", "w", out)
    return Trial(program, {"w": sample(OUTPUTS, COLUMNS), "norm": _ramp(COLUMNS)}, [x, branch], out)


def _experts(sample: Sample) -> Trial:
    scores, ids, shares = (ops.Buffer(name, LANES) for name in ("scores", "ids", "shares"))
    x, out = (ops.Buffer(name, 2 * BLOCK) for name in "xo")
    inner, experts = ops.Buffer("inner", x.width, slots=2), ops.Experts(3, 2, range(3), ids)
    program = (
        ops.Route(scores, 3, 2, True, ids, shares),
        ops.ExpertGatedMatmul(x, experts, "gate", "gate", x.width, inner),
        ops.ExpertMatmul(inner, experts, "down", shares, out),
    )
    weights = dict.fromkeys(("gate", "down"), sample(3 * x.width, x.width))
    return Trial(program, weights, [x, scores], out)


def _attention(width: int, latent_width: int, is_quantized: bool, shard: ops.CacheShard) -> Trial:
    cache = ops.Cache(0, 1, width, is_quantized, shard=shard, latent_width=latent_width)
    queries, out = ops.Buffer("q", 2 * width), ops.Buffer("o", 2 * cache.value_width)
    keys, values = ops.Buffer("k", width), ops.Buffer("v", cache.value_width)
    whole = ops.Buffer("whole", 2 * cache.query_width) if latent_width else queries
    parts = ops.Buffer("parts", out.width + 2 * ops.LSE_WIDTH) if shard.is_split else out
    rope = ops.Rope(tuple(1e4 ** -np.linspace(0, 1, width // 2)))
    norm = None if latent_width else ops.HeadNorm("norm", "norm", width, 1e-5)
    program: tuple[ops.Op, ...] = (
        ops.RopeStore(queries, keys, values, cache, rope, None, norm),
        *[ops.ConcatHeads(queries, out, 2, whole)] * bool(latent_width),
        ops.Attend(whole, cache, 2, 0, 2 * cache.query_width**-0.5, parts),
        *[ops.MergeAttention(parts, cache.value_width, out)] * shard.is_split,
    )
    steps = SPLIT_CACHE_STEPS if shard.is_split else ATTENTION_STEPS
    return Trial(program, {"norm": _ramp(width)}, [queries, keys, values, out], out, steps)


def _recurrence(key_width: int, decays_per_channel: bool, taps: frozenset[int]) -> Trial:
    queries, keys = (ops.Buffer(name, key_width) for name in "qk")
    values, gate, out = (ops.Buffer(name, BLOCK) for name in "vgo")
    decay = ops.Buffer("decay", key_width if decays_per_channel else LANES)
    shape = key_width, BLOCK, 1, 0, 0, decays_per_channel, 1.0
    program: tuple[ops.Op, ...] = (
        ops.Decay(decay, "bias", "rate"),
        *(ops.CausalConv(values, f"conv{n}", BLOCK, n) for n in taps),
        ops.DeltaRule("state", queries, keys, values, decay, gate, *shape, out),
        ops.GatedNorm(out, gate, "norm", BLOCK, BLOCK, 1e-2),
        ops.SigmoidGate(out, gate),
    )
    sizes = {"bias": decay.width, "rate": decay.width, "norm": BLOCK}
    sizes |= {f"conv{n}": n * BLOCK for n in taps}
    weights = {name: _ramp(size) for name, size in sizes.items()}
    return Trial(program, weights, [queries, keys, values, gate, decay], out, RECURRENT_STEPS)


def _top_k() -> Trial:
    x, logits = ops.Buffer("x", COLUMNS), ops.Buffer("logits", COLUMNS, ops.Rows.OUTPUTS)
    return Trial((ops.Copy(x, logits),), {}, [x], logits)


def _ramp(size: int) -> Floats:
    return np.linspace(-1, -0.1, size, dtype=np.float32)
