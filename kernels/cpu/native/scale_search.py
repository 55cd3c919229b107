"""The scale that rounds a block of weights with the least squared error. A task is 16 blocks."""

from spmd.kernels.cpu.abi import BytePtr, FloatPtr, ScaleSearchArgs
from spmd.kernels.cpu.native.language import Floats, inline
from spmd.kernels.cpu.native.memory import as_floats, opaque
from spmd.kernels.cpu.native.vector import (
    ROUNDER,
    absolute,
    fma,
    if_greater,
    load,
    maximum,
    minimum,
    splat,
    store,
)
from spmd.kernels.formats import BLOCK, LANES

TRIALS = 20  # places for a block's peak: from a little short of the codes' end to past it
TINY = 1e-30


@inline
def fit(columns: FloatPtr, per_unit: Floats, zero: int) -> tuple[Floats, Floats]:
    """Rounds with a trial scale. Returns the best scale for those codes, and the error it saves."""
    low, high, rounder = splat(-zero), splat(zero - 1), splat(ROUNDER)
    cross, squares = splat(0.0), splat(TINY)
    for column in range(opaque(BLOCK)):
        x = load(columns + column * LANES)
        code = minimum(maximum(fma(x, per_unit, rounder) - rounder, low), high)
        cross, squares = fma(code, x, cross), fma(code, code, squares)
    return cross / squares, cross / squares * cross


@inline
def search(args: ScaleSearchArgs, first: int, last: int, scratch: BytePtr) -> None:
    columns = as_floats(scratch)  # a block in each lane
    for task in range(first, last):
        for block in range(opaque(LANES)):
            for column in range(BLOCK):
                columns[column * LANES + block] = args.weights[
                    (task * LANES + block) * BLOCK + column
                ]
        peak = splat(TINY)
        for column in range(BLOCK):
            x = load(columns + column * LANES)
            peak = if_greater(absolute(x), absolute(peak), x, peak)
        best, best_saving = splat(0.0), splat(0.0)
        for trial in range(opaque(TRIALS)):
            # Codes reach one step further below zero than above, so the peak is given that end.
            reach = args.zero + (trial - 12) * (0.1 + args.zero / 200)
            scale, saving = fit(columns, splat(-reach) / peak, args.zero)
            best = if_greater(saving, best_saving, scale, best)
            best_saving = maximum(saving, best_saving)
        store(args.scales + task * LANES, best)
