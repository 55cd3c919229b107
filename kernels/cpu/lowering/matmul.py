"""Lowers matmuls, which quantise their input if the weights are integers."""

from typing import Any, assert_never

import numpy as np

from spmd.kernels import ops
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.lowering.call_list import CallList, native, super_scales
from spmd.kernels.cpu.lowering.rowwise import activate_and_mul
from spmd.kernels.cpu.workspace import Activations
from spmd.kernels.formats import BLOCK, LANES, IntegerFormat
from spmd.kernels.runtime.abi import FloatPtr, pointer


def lower(calls: CallList, op: ops.MatmulOp) -> None:
    buffer_of = calls.workspace.buffer
    match op:
        case ops.Matmul():
            matmul(calls, buffer_of(op.x), op.weight, buffer_of(op.out))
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


def _quantize(calls: CallList, x: Activations, format: IntegerFormat) -> abi.QuantizeArgs:
    """Quantises `x`. Consecutive matmuls of one input share that."""
    shape = (x.grouping.max_rows, x.width // BLOCK, abi.QUANTIZED_BYTES)
    out = pointer(calls.workspace.array("quantized", shape, np.uint8))
    bits = 0 if format.has_minimum else format.bits
    args = abi.QuantizeArgs(x.rows, x.at, out, x.width, bits, format.zero, format.scales)
    if args != calls.quantized:
        calls.add_elementwise(native("rowwise:quantize_blocks"), args, x.width)
    return args
