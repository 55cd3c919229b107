"""A query's online softmax: a vector of its maximum, one of its sum, and its weighted values."""

from spmd.kernels.cpu.abi import SOFTMAX_FLOATS
from spmd.kernels.cpu.native.rowwise import fill_zeros
from spmd.kernels.formats import LANES
from spmd.kernels.ops import LSE_WIDTH
from spmd.kernels.runtime.abi import FloatPtr
from spmd.kernels.runtime.native.language import Floats, inline
from spmd.kernels.runtime.native.vector import (
    exp,
    fma,
    lane_max,
    lane_sum,
    lanes_between,
    load,
    log,
    maximum,
    splat,
    store,
)

LOWEST_SCORE = -1e30


@inline
def copy_scaled(x: FloatPtr, factor: Floats, out: FloatPtr, width: int) -> None:
    for i in range(0, width, LANES):
        store(out + i, load(x + i) * factor)


@inline
def begin(state: FloatPtr, width: int) -> None:
    store(state, splat(LOWEST_SCORE))
    fill_zeros(state + LANES, LANES + width)


@inline
def weigh(
    state: FloatPtr, scores: FloatPtr, first: int, last: int, scored: int, width: int
) -> None:
    """Turns the scores from `first` up to `last` into weights, and the others into zeros."""
    peak = old_peak = load(state)
    for i in range(0, min(last, scored), LANES):
        peak = maximum(peak, lanes_between(first - i, last - i, load(scores + i), peak))
    peak = splat(lane_max(peak))
    copy_scaled(state + LANES, exp(old_peak - peak), state + LANES, LANES + width)
    total = load(state + LANES)
    for i in range(0, scored, LANES):
        weights = lanes_between(first - i, last - i, exp(load(scores + i) - peak), splat(0.0))
        store(scores + i, weights)
        total = total + weights
    store(state, peak)
    store(state + LANES, total)


@inline
def merge(whole: FloatPtr, part: FloatPtr, width: int) -> None:
    """Merges a part's softmax into `whole`. A part with no visible position changes no bit."""
    peak = maximum(load(whole), load(part))
    whole_scale, part_scale = exp(load(whole) - peak), exp(load(part) - peak)
    store(whole, peak)
    for i in range(LANES, SOFTMAX_FLOATS + width, LANES):
        store(whole + i, fma(load(part + i), part_scale, load(whole + i) * whole_scale))


@inline
def add_sink(state: FloatPtr, sink: float, width: int) -> None:
    """Adds a position with this score, whose value is zero."""
    peak = maximum(load(state), splat(sink))
    copy_scaled(state + LANES, exp(load(state) - peak), state + LANES, LANES + width)
    weight = lanes_between(0, 1, exp(splat(sink) - peak), splat(0.0))
    store(state, peak)
    store(state + LANES, load(state + LANES) + weight)


@inline
def finish(state: FloatPtr, out: FloatPtr, width: int) -> None:
    factor = splat(1.0) / splat(lane_sum(load(state + LANES)))
    copy_scaled(state + SOFTMAX_FLOATS, factor, out, width)


@inline
def finish_with_lse(state: FloatPtr, out: FloatPtr, width: int) -> None:
    """A query that has seen no position gets zeros, and the lowest score as its log-sum-exp."""
    total = maximum(splat(0.5), splat(lane_sum(load(state + LANES))))
    copy_scaled(state + SOFTMAX_FLOATS, splat(1.0) / total, out, width)
    for i in range(0, LSE_WIDTH, LANES):
        store(out + width + i, load(state) + log(total))
