"""Rounds with error feedback (kernels/feedback.py). A task is a strip, with a row in each lane.

Each tile is rounded with many scales, feedback included, and keeps the one that costs least.
"""

from spmd.kernels.cpu.abi import FEEDBACK_TRIALS, FeedbackArgs
from spmd.kernels.cpu.native.scale_search import SIZE, TINY, nearest, peak_of
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import Floats, FloatsPtr, inline
from spmd.kernels.runtime.native.memory import as_floats, float_registers, opaque
from spmd.kernels.runtime.native.vector import (
    ROUNDER,
    absolute,
    clamp,
    fma,
    if_greater,
    load,
    minimum,
    splat,
    store,
)

SUMS = 8  # columns whose targets are summed at a time
TOGETHER = 4  # trials that run side by side, since each is one long chain


@inline
def aim(errors: FloatPtr, done: int, gains: FloatPtr, targets: FloatPtr) -> None:
    """A tile's targets are its weights, which follow the `done` errors, plus their feedback."""
    sums = float_registers()
    for first in range(0, opaque(BLOCK), SUMS):
        for n in range(SUMS):
            sums[n] = load(errors + (done + first + n) * LANES)
        for column in range(done):
            error = load(errors + column * LANES)
            for n in range(SUMS):
                sums[n] = fma(error, splat(gains[column * BLOCK + first + n]), sums[n])
        for n in range(SUMS):
            store(targets + (first + n) * LANES, sums[n])


@inline
def try_scales(
    args: FeedbackArgs,
    targets: FloatPtr,
    gains: FloatPtr,
    scales: FloatsPtr,
    costs: FloatsPtr,
    values: FloatPtr,
    trials: int,
    table_size: int,
) -> None:
    """Rounds a tile with each scale. `values` gets those of the first."""
    errors, aims, inverses = targets + SIZE, float_registers(), float_registers()
    for n in range(trials):
        costs[n] = splat(0.0)
        inverses[n] = if_greater(absolute(scales[n]), splat(TINY), splat(1.0) / scales[n], costs[n])
    for column in range(opaque(BLOCK)):
        target, own = load(targets + column * LANES), gains + column * BLOCK
        for n in range(trials):
            aims[n] = target
        for before in range(column):
            for n in range(trials):
                error = load(errors + (before * trials + n) * LANES)
                aims[n] = fma(error, splat(own[before]), aims[n])
        for n in range(trials):
            value = nearest(aims[n] * inverses[n], args.zero, args.table, table_size)
            store(errors + (column * trials + n) * LANES, target - value * scales[n])
            missed = aims[n] - value * scales[n]
            costs[n] = fma(missed * missed, splat(own[column]), costs[n])
            if n == 0:
                store(values + column * LANES, value)


@inline
def round_tile(
    args: FeedbackArgs,
    targets: FloatPtr,
    gains: FloatPtr,
    unit: Floats,
    values: FloatPtr,
    table_size: int,
) -> Floats:
    """Returns the tile's scale, as a multiple of `unit`."""
    scales, costs, factors = float_registers(), float_registers(), float_registers()
    peak, best, least = peak_of(targets) / unit, splat(0.0), splat(3e38)
    for first in range(0, opaque(FEEDBACK_TRIALS), TOGETHER):
        for n in range(TOGETHER):
            factor = clamp(peak / splat(args.peak_values[first + n]), args.max_factor)
            factors[n] = factor + splat(ROUNDER) - splat(ROUNDER)
            scales[n] = factors[n] * unit
        try_scales(args, targets, gains, scales, costs, values, TOGETHER, table_size)
        for n in range(TOGETHER):
            best, least = if_greater(least, costs[n], factors[n], best), minimum(costs[n], least)
    scales[0] = best * unit
    try_scales(args, targets, gains, scales, costs, values, 1, table_size)
    return best


@inline
def search(args: FeedbackArgs, first: int, last: int, scratch: BytePtr, table_size: int) -> None:
    targets = as_floats(scratch)
    for strip in range(first, last):
        errors, gains = args.weights + strip * args.tiles * SIZE, args.gains
        for tile in range(args.tiles):
            aim(errors, tile * BLOCK, gains, targets)
            gains += tile * BLOCK * BLOCK
            at = strip * args.tiles + tile
            unit, values = load(args.units + at * LANES), args.values + at * SIZE
            factor = round_tile(args, targets, gains, unit, values, table_size)
            gains += BLOCK * BLOCK
            store(args.factors + at * LANES, factor)
            own = errors + tile * SIZE
            for i in range(0, SIZE, LANES):
                store(own + i, load(own + i) - load(values + i) * (factor * unit))
