"""Finds each block's scale with the least weighted squared error. A task is 16 blocks."""

from spmd.kernels.cpu.abi import ScaleSearchArgs
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import Floats, inline
from spmd.kernels.runtime.native.memory import as_floats, opaque
from spmd.kernels.runtime.native.vector import (
    ROUNDER,
    absolute,
    fma,
    if_greater,
    load,
    maximum,
    minimum,
    splat,
    square_root,
    store,
)

TRIALS = 20  # codes tried for a block's peak, from a little inside the codes' range to past it
TINY = 1e-30
SIZE = BLOCK * LANES


@inline
def gather(args: ScaleSearchArgs, task: int, values: FloatPtr, costs: FloatPtr) -> Floats:
    """Puts a block in each lane, scaled to a peak of 1, and returns the peaks."""
    for lane in range(opaque(LANES)):
        block = task * LANES + lane
        for column in range(BLOCK):
            values[column * LANES + lane] = args.weights[block * BLOCK + column]
            costs[column * LANES + lane] = args.importance[block % args.row_blocks * BLOCK + column]
    peak, squares = splat(TINY), splat(0.0)
    for i in range(0, SIZE, LANES):
        peak = if_greater(absolute(load(values + i)), absolute(peak), load(values + i), peak)
    for i in range(0, SIZE, LANES):
        x = load(values + i) / peak
        store(values + i, x)
        squares = fma(x, x, squares)
    # Large weights matter more than their share of the squared error says.
    typical = square_root(squares / splat(BLOCK))
    for i in range(0, SIZE, LANES):
        store(costs + i, load(costs + i) * (typical + absolute(load(values + i))))
    return peak


@inline
def fit(values: FloatPtr, costs: FloatPtr, peak_code: float, zero: int) -> tuple[Floats, Floats]:
    """Quantises with a trial scale. Returns those codes' best scale, and the error it saves."""
    low, high, rounder = splat(-zero), splat(zero - 1), splat(ROUNDER)
    cross, squares = splat(0.0), splat(TINY)
    for i in range(0, opaque(SIZE), LANES):
        x = load(values + i)
        code = minimum(maximum(fma(x, splat(peak_code), rounder) - rounder, low), high)
        weighted = code * load(costs + i)
        cross, squares = fma(weighted, x, cross), fma(weighted, code, squares)
    return cross / squares, cross / squares * cross


@inline
def search(args: ScaleSearchArgs, first: int, last: int, scratch: BytePtr) -> None:
    values, costs = as_floats(scratch), as_floats(scratch) + SIZE
    for task in range(first, last):
        peak = gather(args, task, values, costs)
        best, best_saving = splat(0.0), splat(0.0)
        for trial in range(opaque(TRIALS)):
            # Codes reach one step further below zero than above, so the peak is given that end.
            peak_code = -args.zero - (trial - 12) * (0.1 + args.zero / 200)
            scale, saving = fit(values, costs, peak_code, args.zero)
            best = if_greater(saving, best_saving, scale, best)
            best_saving = maximum(saving, best_saving)
        store(args.scales + task * LANES, best * peak)
