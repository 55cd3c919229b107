"""MoE kernels: routing, sorting rows by expert, and summing the experts' results."""

from spmd.kernels.cpu.abi import Group, RouteArgs, SortArgs, WeightedSumArgs
from spmd.kernels.cpu.native.rowwise import task_columns, task_rows
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_longs
from spmd.kernels.runtime.native.vector import (
    exp,
    fma,
    lane,
    lane_sum,
    lanes_between,
    load,
    nan_unless_finite,
    splat,
    store,
)

TAKEN = -3e38
GROUP_WORDS = len(Group._fields)


@inline
def route_row(args: RouteArgs, scores: FloatPtr, ids: FloatPtr, weights: FloatPtr) -> None:
    """Writes a row's top experts and their softmax. Ties go to the first. Overwrites `scores`."""
    check = splat(0.0)
    for i in range(0, args.width, LANES):
        own = lanes_between(0, args.experts - i, load(scores + i), splat(0.0))
        check = check + nan_unless_finite(own)
    if lane_sum(check) != 0:  # any distinct experts will do, since their weights are NaN
        for k in range(args.active):
            ids[k], weights[k] = k, lane_sum(check)
        return
    for k in range(args.active):
        best, score = 0, scores[0]
        for expert in range(args.experts):
            if scores[expert] > score:
                best, score = expert, scores[expert]
        ids[k], weights[k], scores[best] = best, score, TAKEN
    peak, total = splat(weights[0]), splat(0.0)
    for k in range(args.active):
        weights[k] = lane(exp(splat(weights[k]) - peak), 0)
        total = total + splat(weights[k])
    for expert in range(0 if args.renormalize else args.experts):
        total = total + exp(splat(scores[expert]) - peak)
    for k in range(args.active):
        weights[k] = lane(splat(weights[k]) / total, 0)


@inline
def route(args: RouteArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        at = row * args.out_width
        route_row(args, args.scores + row * args.width, args.ids + at, args.weights + at)


@inline
def sort_by_expert(args: SortArgs, first: int, last: int, scratch: BytePtr) -> None:
    """One task. Sorts the rows' choices into slots by expert, so that each expert is read once."""
    choices, next_slot = args.rows[0] * args.active, as_longs(scratch)
    for expert in range(args.experts):
        next_slot[expert] = 0
    for row in range(args.rows[0]):
        for k in range(args.active):
            args.slots[row * args.active + k] = expert = int(args.ids[row * args.ids_width + k])
            next_slot[expert] += 1
    groups = slot = 0
    for expert in range(args.first_held, args.last_held):
        rows, next_slot[expert] = next_slot[expert], slot
        if rows > 0:
            group = args.groups + groups * GROUP_WORDS
            group[0], group[1], group[2] = expert, slot, rows
            groups, slot = groups + 1, slot + rows
    for choice in range(choices):
        expert, args.slots[choice] = args.slots[choice], -1
        if args.first_held <= expert < args.last_held:
            args.slots[choice] = next_slot[expert]
            args.sources[next_slot[expert]] = choice // args.active
            next_slot[expert] += 1
    args.group_count[0], args.slot_count[0] = groups, slot


@inline
def weighted_sum(args: WeightedSumArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        row, column, size, _ = task_columns(task, args.width)
        slots, weights = args.slots + row * args.active, args.weights + row * args.weights_width
        for i in range(column, column + size, LANES):
            total = splat(0.0)
            for k in range(args.active):
                if slots[k] >= 0:
                    result = load(args.x + slots[k] * args.width + i)
                    total = fma(splat(weights[k]), result, total)
            store(args.out + row * args.width + i, total)
