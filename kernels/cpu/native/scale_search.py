"""Finds each block's scale with the least weighted squared error. A task is 16 blocks."""

from spmd.kernels.cpu.abi import SEARCH_TRIALS, ScaleSearchArgs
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

TINY = 1e-30
SIZE = BLOCK * LANES


@inline
def nearest(x: Floats, zero: int, table: FloatPtr, table_size: int) -> Floats:
    """The nearest of a format's values: those of its table, or else -zero to zero - 1."""
    if not table_size:
        return minimum(maximum(x + splat(ROUNDER) - splat(ROUNDER), splat(-zero)), splat(zero - 1))
    value = splat(table[0])
    for n in range(1, table_size):  # the midpoints follow the values
        value = if_greater(x, splat(table[table_size + n - 1]), splat(table[n]), value)
    return value


@inline
def peak_of(values: FloatPtr) -> Floats:
    """In each lane, the block's value that is furthest from zero."""
    peak = splat(TINY)
    for i in range(0, SIZE, LANES):
        peak = if_greater(absolute(load(values + i)), absolute(peak), load(values + i), peak)
    return peak


@inline
def gather(args: ScaleSearchArgs, task: int, values: FloatPtr, costs: FloatPtr) -> Floats:
    """Puts a block in each lane, scaled to a peak of 1, and returns the peaks."""
    for lane in range(opaque(LANES)):
        block = task * LANES + lane
        for column in range(BLOCK):
            values[column * LANES + lane] = args.weights[block * BLOCK + column]
            costs[column * LANES + lane] = args.importance[block % args.row_blocks * BLOCK + column]
    peak, squares = peak_of(values), splat(0.0)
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
def fit(
    args: ScaleSearchArgs, values: FloatPtr, costs: FloatPtr, trial: int, table_size: int
) -> tuple[Floats, Floats]:
    """Quantises with a trial scale. Returns those codes' best scale, and the error it saves."""
    cross, squares = splat(0.0), splat(TINY)
    for i in range(0, opaque(SIZE), LANES):
        x = load(values + i)
        code = nearest(x * splat(args.peak_values[trial]), args.zero, args.table, table_size)
        weighted = code * load(costs + i)
        cross, squares = fma(weighted, x, cross), fma(weighted, code, squares)
    return cross / squares, cross / squares * cross


@inline
def search(args: ScaleSearchArgs, first: int, last: int, scratch: BytePtr, table_size: int) -> None:
    values, costs = as_floats(scratch), as_floats(scratch) + SIZE
    for task in range(first, last):
        peak = gather(args, task, values, costs)
        best, best_saving = splat(0.0), splat(0.0)
        for trial in range(opaque(SEARCH_TRIALS)):
            scale, saving = fit(args, values, costs, trial, table_size)
            best = if_greater(saving, best_saving, scale, best)
            best_saving = maximum(saving, best_saving)
        store(args.scales + task * LANES, best * peak)
