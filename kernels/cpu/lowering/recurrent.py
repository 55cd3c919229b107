"""Lowers the ops of recurrent layers."""

from typing import assert_never

from spmd.kernels import ops
from spmd.kernels.backend import MAX_DRAFT
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.lowering.call_list import CallList, native
from spmd.kernels.cpu.workspace import Activations
from spmd.kernels.runtime.abi import pointer


def lower(calls: CallList, op: ops.RecurrentOp) -> None:
    buffer_of = calls.workspace.buffer
    match op:
        case ops.CausalConv():
            _causal_conv(calls, op)
        case ops.Decay():
            _decay(calls, op, buffer_of(op.x))
        case ops.DeltaRule():
            _delta_rule(calls, op)
        case _:
            assert_never(op)


def _causal_conv(calls: CallList, op: ops.CausalConv) -> None:
    workspace, state = calls.workspace, op.state
    x, weight = workspace.buffer(op.x).at, workspace.vector(op.weight, op.x.width * op.taps)
    args = abi.ConvArgs(*workspace.scan(state), x, weight, op.head_width, op.taps)
    calls.add_in_place(op.x, native("causal_conv:causal_conv"), args, 1, state.heads)
    window_rows = op.taps + MAX_DRAFT + workspace.capacity.rows
    calls.need_scratch(4 * window_rows * op.head_width)


def _decay(calls: CallList, op: ops.Decay, x: Activations) -> None:
    bias, rate = (calls.workspace.vector(name, x.width) for name in (op.bias, op.rate))
    args = abi.DecayArgs(x.rows, x.at, x.width, bias, rate)
    calls.add_in_place(op.x, native("rowwise:decay"), args)


def _delta_rule(calls: CallList, op: ops.DeltaRule) -> None:
    workspace, state, is_by_channel = calls.workspace, op.state, op.decays_per_channel
    args = abi.DeltaRuleArgs(
        *workspace.scan(state),
        draft_floats=state.draft_floats,
        queries=workspace.buffer(op.queries).at,
        keys=workspace.buffer(op.keys).at,
        keys_width=op.keys.width,
        values=workspace.buffer(op.values).at,
        decay=pointer(workspace.memory(op.decay)[:, 0 if is_by_channel else op.first_gate :]),
        decay_width=op.decay.width,
        decay_channels=op.key_width if is_by_channel else 1,
        beta=pointer(workspace.memory(op.beta)[:, op.first_gate :]),
        beta_width=op.beta.width,
        key_width=op.key_width,
        value_width=op.value_width,
        group=op.group,
        head_offset=op.head_offset,
        scale=op.scale,
        out=workspace.buffer(op.out).at,
    )
    calls.add(native("delta_rule:delta_rule"), args, 1, state.heads)
    needed = 4 * (state.floats + 4 * op.key_width + op.value_width)
    calls.need_scratch(needed)
