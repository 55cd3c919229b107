"""Lowers matmuls, which quantise their input if the weights are integers."""

from typing import Any, assert_never

import numpy as np

from spmd.kernels import ops
from spmd.kernels.calls import ALL_ROWS
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.lowering.call_list import CallList, native, super_scales
from spmd.kernels.cpu.lowering.rowwise import activate_and_mul
from spmd.kernels.cpu.workspace import Activations, Grouping
from spmd.kernels.formats import BLOCK, LANES, IntegerFormat
from spmd.kernels.runtime.abi import FloatPtr, LongPtr, pointer


def lower(calls: CallList, op: ops.MatmulOp) -> None:
    buffer_of = calls.workspace.buffer
    match op:
        case ops.Matmul():
            matmul(calls, buffer_of(op.x), op.weight, buffer_of(op.out))
        case ops.HeadMatmul():
            _head_matmul(calls, op, buffer_of(op.x), buffer_of(op.out))
        case ops.GatedMatmul():
            out = buffer_of(op.out)
            gates = gate_and_up(calls, op, buffer_of(op.x), out)
            activate_and_mul(calls, op.activation, gates, out, out, op.limit)
        case ops.AddBias():
            add_bias(calls, buffer_of(op.x), calls.workspace.vector(op.bias, op.x.width))
        case _:
            assert_never(op)


def matmul(
    calls: CallList, x: Activations, weight: str, out: Activations, interleave: int = 0
) -> None:
    grouping, strips = x.grouping, out.width // LANES
    matrix = calls.workspace.matrix(weight, x.width, out.width * grouping.experts)
    format = matrix.format
    quantized = _quantize(calls, x, format) if isinstance(format, IntegerFormat) else None
    source: Any = quantized.out if quantized else x.at
    args = abi.MatmulArgs(
        grouping.group_count,
        grouping.groups,
        source,
        out.at,
        pointer(matrix.data),
        *super_scales(matrix),
        super_offset=matrix.super_offset,
        panels=len(matrix.data),
        panel_step=matrix.data.strides[0],
        run_tiles=matrix.panel_width // BLOCK,
        strips=strips,
        experts=grouping.experts,
        interleave_strips=interleave // LANES or strips,
    )
    module = "integer_matmul" if quantized else "float_matmul"
    if x == calls.multiplied:
        calls.overlap_last_call()
    calls.add(native(f"{module}:matmul", format.constants), args, grain=1, units=strips)
    calls.quantized, calls.multiplied = quantized, x


def gate_and_up(
    calls: CallList,
    op: ops.GatedMatmul | ops.ExpertGatedMatmul,
    x: Activations,
    out: Activations,
    interleave: int = 0,
) -> Activations:
    """Returns the gates. The ups go into `out`."""
    gates = calls.workspace.temporary("gates", out.width, out.grouping)
    matmul(calls, x, op.gate, gates, interleave)
    matmul(calls, x, op.up, out, interleave)
    return gates


def add_bias(
    calls: CallList, x: Activations, bias: FloatPtr, experts: Any = 0, expert_step: int = 0
) -> None:
    args = abi.BiasArgs(x.rows, x.at, x.width, bias, experts, expert_step)
    calls.add_elementwise(native("activation:add_bias"), args, x.width)


def _head_matmul(calls: CallList, op: ops.HeadMatmul, x: Activations, out: Activations) -> None:
    workspace, max_slots = calls.workspace, x.grouping.max_rows * op.heads
    sources, slots = map(pointer, workspace.array("heads' slots", (2, max_slots), np.int64))
    groups = pointer(workspace.array("groups", (op.heads, len(abi.Group._fields)), np.int64))
    slot_count, group_count = map(pointer, calls.inputs.by_head[op.x.rows, :, None])
    order = abi.SortByHeadArgs(x.rows, op.heads, sources, slots, slot_count, groups, group_count)
    calls.add(native("heads:sort_by_head"), order, ALL_ROWS)
    grouping = Grouping(slot_count, max_slots, group_count, groups, op.heads)
    given = workspace.temporary("heads", x.width // op.heads, grouping)
    results = workspace.temporary("heads' results", out.width // op.heads, grouping)
    gather_rows(calls, x.at, sources, given)
    matmul(calls, given, op.weight, results)
    gather_rows(calls, results.at, slots, results._replace(at=out.at))


def gather_rows(calls: CallList, x: FloatPtr, sources: LongPtr, out: Activations) -> None:
    """Fills each row of `out` with the row of `x` that `sources` names."""
    args = abi.CopyArgs(out.rows, x, out.width, sources, out.at, out.width, out.width)
    calls.add_elementwise(native("rowwise:copy"), args, out.width)


def _quantize(calls: CallList, x: Activations, format: IntegerFormat) -> abi.QuantizeArgs:
    """Quantises `x`. Consecutive matmuls of one input share that."""
    shape = (x.grouping.max_rows, x.width // BLOCK, abi.QUANTIZED_BYTES)
    out = pointer(calls.workspace.array("quantized", shape, np.uint8))
    bits = 0 if format.has_minimum else format.bits
    args = abi.QuantizeArgs(x.rows, x.at, out, x.width, bits, format.zero, format.scales)
    if args != calls.quantized:
        calls.add_elementwise(native("rowwise:quantize_blocks"), args, x.width)
    return args
