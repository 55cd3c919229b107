"""Lowers lookups, copies, sums and norms."""

import math
from collections.abc import Callable
from typing import assert_never

from spmd.kernels import ops
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.lowering.call_list import CallList, native, row_tasks, super_scales
from spmd.kernels.cpu.workspace import Activations
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import pointer


def lower(calls: CallList, op: ops.RowwiseOp) -> None:
    buffer_of = calls.workspace.buffer
    match op:
        case ops.Embed():
            _embed(calls, op, buffer_of(op.out))
        case ops.Clear():
            out = buffer_of(op.out)
            calls.add(native("rowwise:clear"), abi.ClearArgs(out.rows, out.at, out.width))
        case ops.Copy():
            _copy(calls, op)
        case ops.ConcatHeads():
            _concat_heads(calls, op, buffer_of(op.out))
        case ops.Add():
            out = buffer_of(op.out)
            args = abi.AddArgs(
                out.rows, buffer_of(op.branch).at, op.branch_scale, out.at, out.width
            )
            calls.add_elementwise(native("rowwise:add"), args, out.width)
        case ops.Scale():
            weight = calls.workspace.vector(op.weight, LANES)
            _in_place(calls, "scale", abi.ScaleArgs, buffer_of(op.x), weight)
        case ops.SoftCap():
            _in_place(calls, "soft_cap", abi.SoftCapArgs, buffer_of(op.x), op.cap)
        case ops.AddNorm():
            _add_norm(calls, op, buffer_of(op.out))
        case ops.SumSquares():
            _sum_squares(calls, op)
        case ops.ShardedNorm():
            _sharded_norm(calls, op, buffer_of(op.x))
        case ops.SigmoidGate():
            _sigmoid_gate(calls, op, buffer_of(op.x), buffer_of(op.gate))
        case ops.ActivateAndMul():
            x = buffer_of(op.x)
            activate_and_mul(calls, op.activation, x, buffer_of(op.up), x)
        case ops.GatedNorm():
            _gated_norm(calls, op, buffer_of(op.x))
        case _:
            assert_never(op)


def activate_and_mul(
    calls: CallList,
    activation: ops.Activation,
    x: Activations,
    up: Activations,
    out: Activations,
    limit: float = math.inf,
) -> None:
    kinds = (int(activation == each) for each in ("gelu_tanh", "swiglu_oai"))
    args = abi.GateArgs(out.rows, x.at, up.at, out.at, out.width, limit)
    calls.add_elementwise(native("activation:gate", *kinds), args, out.width)


def _in_place(
    calls: CallList, kernel: str, record: Callable[..., object], x: Activations, operand: object
) -> None:
    args = record(x.rows, x.at, x.width, operand)
    calls.add_elementwise(native(f"rowwise:{kernel}"), args, x.width)


def _embed(calls: CallList, op: ops.Embed, out: Activations) -> None:
    table = calls.workspace.matrix(op.table, out.width)
    args = abi.EmbedArgs(
        rows=out.rows,
        tokens=pointer(calls.inputs.tokens),
        table=pointer(table.data),
        supers=super_scales(table)[0],
        supers_strip_step=super_scales(table)[1],
        supers_column_step=super_scales(table)[2],
        first_token=op.first_token,
        token_count=table.rows,
        scale=op.scale,
        out=out.at,
        width=out.width,
    )
    calls.add_elementwise(native("rowwise:embed", table.format.constants), args, out.width)


def _copy(calls: CallList, op: ops.Copy) -> None:
    memory, inputs = calls.workspace.memory, calls.inputs
    sources = inputs.every_row
    if op.x.rows is not op.out.rows:
        sources = inputs.output_rows if op.x.rows is ops.Rows.TOKENS else inputs.output_of_row
    x = pointer(memory(op.x)[:, op.first_column :]), op.x.width, pointer(sources)
    out = pointer(memory(op.out)[:, op.first_out_column :]), op.out.width
    rows = calls.workspace.buffer(op.out).rows
    args = abi.CopyArgs(rows, *x, *out, op.columns)
    calls.add(native("rowwise:copy"), args, 1, row_tasks(op.columns))  # it moves columns


def _concat_heads(calls: CallList, op: ops.ConcatHeads, out: Activations) -> None:
    first, second = (
        (calls.workspace.buffer(x).at, x.width // op.heads) for x in (op.first, op.second)
    )
    calls.add(native("heads:concat"), abi.ConcatArgs(out.rows, op.heads, *first, *second, out.at))


def _add_norm(calls: CallList, op: ops.AddNorm, out: Activations) -> None:
    workspace, x = calls.workspace, calls.workspace.buffer(op.residual).at
    branch = (workspace.buffer(op.branch).at, op.branch_scale) if op.branch else (x, 0.0)
    squares = workspace.temporary("squares", 1, out.grouping).at
    sums = abi.AddSquaresArgs(out.rows, x, *branch, out.width, squares)
    calls.add(native("rowwise:add_squares"), sums)
    args = abi.NormArgs(
        rows=out.rows,
        x=x,
        width=out.width,
        weight=workspace.vector(op.weight, out.width),
        squares=squares,
        squares_width=1,
        columns=1,
        size=out.width,
        epsilon=op.epsilon,
        gain=op.gain,
        out=out.at,
    )
    calls.add_elementwise(native("rowwise:norm"), args, out.width)


def _sum_squares(calls: CallList, op: ops.SumSquares) -> None:
    memory, first = calls.workspace.memory, op.runs.start * op.width
    x = pointer(memory(op.x)[:, first:]), op.x.width, op.width, len(op.runs)
    out = pointer(memory(op.out)[:, op.first_column :]), op.out.width
    rows = calls.workspace.buffer(op.x).rows
    calls.add(native("rowwise:sum_squares"), abi.SumSquaresArgs(rows, *x, *out))


def _sharded_norm(calls: CallList, op: ops.ShardedNorm, x: Activations) -> None:
    args = abi.NormArgs(
        rows=x.rows,
        x=x.at,
        width=x.width,
        weight=calls.workspace.vector(op.weight, x.width),
        squares=pointer(calls.workspace.memory(op.squares)[:, op.columns.start :]),
        squares_width=op.squares.width,
        columns=len(op.columns),
        size=op.size,
        epsilon=op.epsilon,
        gain=1.0,
        out=x.at,
    )
    calls.add_elementwise(native("rowwise:norm"), args, x.width)


def _sigmoid_gate(calls: CallList, op: ops.SigmoidGate, x: Activations, gate: Activations) -> None:
    args = abi.SigmoidGateArgs(x.rows, x.at, x.width, gate.at, gate.width, op.is_per_row)
    calls.add_elementwise(native("rowwise:sigmoid_gate"), args, x.width)


def _gated_norm(calls: CallList, op: ops.GatedNorm, x: Activations) -> None:
    norm = calls.workspace.vector(op.weight, op.head_width), op.head_width, op.size, op.epsilon
    gate = calls.workspace.buffer(op.gate or op.x).at
    args = abi.GatedNormArgs(x.rows, x.at, gate, op.gate is not None, x.width, *norm)
    calls.add_elementwise(native("rowwise:gated_norm"), args, x.width, op.head_width)
