"""Lowers ops to calls of the CPU kernels, with a file for each kind of op."""

from spmd.kernels import ops
from spmd.kernels.communicator import Channel
from spmd.kernels.cpu.lowering import attention, experts, matmul, recurrent, rowwise
from spmd.kernels.cpu.lowering.call_list import CallList
from spmd.kernels.cpu.workspace import Workspace


def lower(program: ops.Program, workspace: Workspace, channel: Channel | None) -> CallList:
    calls = CallList(workspace)
    for op in program.ops:
        calls.op = op
        if isinstance(op, ops.RowwiseOp):
            rowwise.lower(calls, op)
        elif isinstance(op, ops.MatmulOp):
            matmul.lower(calls, op)
        elif isinstance(op, ops.ExpertOp):
            experts.lower(calls, op)
        elif isinstance(op, ops.AttentionOp):
            attention.lower(calls, op)
        elif isinstance(op, ops.RecurrentOp):
            recurrent.lower(calls, op)
        else:
            assert channel, "a program with collectives needs a communicator"
            calls.add_transfer(op, channel)
    return calls
