"""Lowers the ops of a mixture of experts."""

from functools import partial
from typing import NamedTuple, assert_never

import numpy as np

from spmd.kernels import ops
from spmd.kernels.calls import ALL_ROWS
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.lowering.call_list import CallList, native
from spmd.kernels.cpu.lowering.matmul import add_bias, gate_and_up, gather_rows, matmul
from spmd.kernels.cpu.lowering.rowwise import activate_and_mul
from spmd.kernels.cpu.workspace import Activations, Grouping
from spmd.kernels.runtime.abi import LongPtr, pointer


class Slots(NamedTuple):
    """An MoE layer works on slots: a copy of a row for each of its experts, sorted by expert."""

    slots: LongPtr
    sources: LongPtr
    experts: LongPtr
    grouping: Grouping


def lower(calls: CallList, op: ops.ExpertOp) -> None:
    buffer_of = calls.workspace.buffer
    match op:
        case ops.Route():
            _route(calls, op)
        case ops.ExpertGatedMatmul():
            _expert_gated_matmul(calls, op, buffer_of(op.x))
        case ops.ExpertMatmul():
            _expert_matmul(calls, op, buffer_of(op.out))
        case ops.AddExpertBiases():
            _add_expert_biases(calls, op, buffer_of(op.x))
        case _:
            assert_never(op)


def _route(calls: CallList, op: ops.Route) -> None:
    scores, ids, weights = map(calls.workspace.buffer, (op.scores, op.ids, op.weights))
    choice = op.experts, op.active, op.renormalize, op.scoring == "sigmoid"
    vector = partial(calls.workspace.vector_or, width=scores.width)
    args = abi.RouteArgs(
        scores.rows,
        scores.at,
        scores.width,
        *choice,
        groups=op.groups,
        active_groups=op.active_groups,
        scale=op.scale,
        bias=vector(op.bias, default=0),
        selection_bias=vector(op.selection_bias, default=0),
        expert_scales=vector(op.expert_scales, default=1),
        ids=ids.at,
        weights=weights.at,
        out_width=ids.width,
    )
    calls.add(native("experts:route"), args)
    calls.sorted = None


def _sort(calls: CallList, experts: ops.Experts) -> Slots:
    """Sorts the rows by expert, once for all the expert matmuls after a Route."""
    workspace, ids = calls.workspace, calls.workspace.buffer(experts.ids)
    max_slots = ids.grouping.max_rows * experts.active
    counts = calls.inputs.routed[experts.ids.rows]
    slots, sources, slot_experts = map(pointer, workspace.array("slots", (3, max_slots), np.int64))
    shape = experts.count, len(abi.Group._fields)
    groups = pointer(workspace.array("groups", shape, np.int64))
    grouping = Grouping(pointer(counts[0:]), max_slots, pointer(counts[1:]), groups, experts.count)
    args = abi.SortArgs(
        rows=ids.rows,
        ids=ids.at,
        ids_width=ids.width,
        experts=experts.count,
        active=experts.active,
        first_held=experts.held.start,
        last_held=experts.held.stop,
        slots=slots,
        sources=sources,
        slot_experts=slot_experts,
        slot_count=grouping.rows,
        groups=grouping.groups,
        group_count=grouping.group_count,
    )
    if experts != calls.sorted:
        calls.add(native("experts:sort_by_expert"), args, ALL_ROWS)
        calls.sorted = experts
    return Slots(slots, sources, slot_experts, grouping)


def _expert_gated_matmul(calls: CallList, op: ops.ExpertGatedMatmul, x: Activations) -> None:
    _, sources, experts, grouping = _sort(calls, op.experts)
    routed = calls.workspace.temporary("routed", x.width, grouping)
    gather_rows(calls, x.at, sources, routed)
    inner = calls.workspace.buffer(op.out)._replace(grouping=grouping)
    gates = gate_and_up(calls, op, routed, inner, op.interleave)
    if biases := op.biases:
        for name, each in (biases.gate, gates), (biases.up, inner):
            bias = calls.workspace.vector(name, op.experts.count * biases.width)
            add_bias(calls, each, bias + 4 * biases.first_column, experts, biases.width)
    activate_and_mul(calls, op.activation, gates, inner, inner, op.limit)


def _expert_matmul(calls: CallList, op: ops.ExpertMatmul, out: Activations) -> None:
    workspace, (slots, *_, grouping) = calls.workspace, _sort(calls, op.experts)
    results = workspace.temporary("routed", out.width, grouping)
    matmul(calls, workspace.buffer(op.x)._replace(grouping=grouping), op.weight, results)
    weights = workspace.buffer(op.weights).at, op.weights.width, op.experts.active
    args = abi.WeightedSumArgs(out.rows, results.at, slots, *weights, out.at, out.width)
    calls.add_elementwise(native("experts:weighted_sum"), args, out.width)


def _add_expert_biases(calls: CallList, op: ops.AddExpertBiases, x: Activations) -> None:
    bias = calls.workspace.vector(op.bias, op.experts * x.width)
    ids, weights = map(calls.workspace.buffer, (op.ids, op.weights))
    args = abi.ExpertBiasesArgs(
        x.rows, x.at, x.width, bias, ids.at, weights.at, ids.width, op.active
    )
    calls.add_elementwise(native("experts:add_expert_biases"), args, x.width)
