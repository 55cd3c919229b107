"""MoE kernels: routing, sorting rows by expert, and summing the experts' results."""

from math import inf

from spmd.kernels.cpu.abi import ExpertBiasesArgs, Group, RouteArgs, SortArgs, WeightedSumArgs
from spmd.kernels.cpu.native.rowwise import add_scaled, task_columns, task_rows
from spmd.kernels.formats import LANES
from spmd.kernels.ops import MIN_TOTAL
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_floats, as_longs
from spmd.kernels.runtime.native.vector import (
    exp,
    fma,
    if_greater,
    lane,
    lane_max,
    lane_sum,
    lanes_between,
    load,
    nan_unless_finite,
    sigmoid,
    splat,
    store,
)

TAKEN = -inf
GROUP_WORDS = len(Group._fields)


@inline
def find_best(keys: FloatPtr, count: int) -> int:
    """Returns the place of the largest key, and of equals the first."""
    places = splat(0.0)  # negated, so that the first is the largest
    for n in range(LANES):
        places = lanes_between(n, n + 1, splat(-n), places)
    best, found = splat(TAKEN), splat(0.0)
    for i in range(0, count, LANES):
        own = lanes_between(0, count - i, load(keys + i), splat(TAKEN))
        found = if_greater(own, best, places - splat(i), found)
        best = if_greater(own, best, own, best)
    return -int(lane_max(if_greater(splat(lane_max(best)), best, splat(TAKEN), found)))


@inline
def keep_best_groups(args: RouteArgs, keys: FloatPtr, totals: FloatPtr) -> None:
    size = args.experts // args.groups
    for group in range(args.groups):
        own = keys + group * size
        best = find_best(own, size)
        key, own[best] = own[best], TAKEN
        totals[group], own[best] = key + own[find_best(own, size)], key
    for _ in range(args.active_groups):
        totals[find_best(totals, args.groups)] = TAKEN
    for group in range(args.groups):
        if totals[group] != TAKEN:
            for expert in range(group * size, (group + 1) * size):
                keys[expert] = TAKEN


@inline
def score(args: RouteArgs, scores: FloatPtr, keys: FloatPtr) -> float:
    """Writes the keys that experts are chosen by. Returns 0, or NaN if any is not finite."""
    check = splat(0.0)
    for i in range(0, args.experts, LANES):
        key = value = logit = load(scores + i) + load(args.bias + i)
        if args.is_sigmoid:
            value = sigmoid(logit)
            key = value + load(args.selection_bias + i)
        store(scores + i, value)
        store(keys + i, key)
        own = nan_unless_finite(logit) + nan_unless_finite(key)
        check = check + lanes_between(0, args.experts - i, own, splat(0.0))
    return lane_sum(check)


@inline
def exponentiate(scores: FloatPtr, count: int, peak: float) -> float:
    """Replaces the scores by the terms of their softmax, and returns their sum."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        terms = exp(load(scores + i) - splat(peak))
        store(scores + i, terms)
        total = total + lanes_between(0, count - i, terms, splat(0.0))
    return lane_sum(total)


@inline
def route_row(args: RouteArgs, row: int, keys: FloatPtr) -> None:
    scores, at = args.scores + row * args.width, row * args.out_width
    ids, weights = args.ids + at, args.weights + at
    check = score(args, scores, keys)
    if check != 0:  # any distinct experts will do, since their weights are NaN
        for k in range(args.active):
            ids[k], weights[k] = k, check
        return
    if args.active_groups < args.groups:
        keep_best_groups(args, keys, keys + args.width)
    for k in range(args.active):
        best = find_best(keys, args.experts)
        ids[k], keys[best] = best, TAKEN
    total = splat(1.0)
    if not args.is_sigmoid:
        total = splat(exponentiate(scores, args.experts, scores[int(ids[0])]))
    if args.renormalize:
        total = splat(MIN_TOTAL)
        for k in range(args.active):
            total = total + splat(scores[int(ids[k])])
    for k in range(args.active):
        expert = int(ids[k])
        scale = splat(args.scale) * splat(args.expert_scales[expert])
        weights[k] = lane(splat(scores[expert]) / total * scale, 0)


@inline
def route(args: RouteArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        route_row(args, row, as_floats(scratch))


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
            args.slot_experts[next_slot[expert]] = expert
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


@inline
def add_expert_biases(args: ExpertBiasesArgs, first: int, last: int, scratch: BytePtr) -> None:
    for task in range(first, last):
        own = task_columns(task, args.width)
        for k in range(own.row * args.ids_width, own.row * args.ids_width + args.active):
            bias = args.bias + int(args.ids[k]) * args.width + own.first
            add_scaled(args.x + own.at, bias, args.weights[k], own.size)
