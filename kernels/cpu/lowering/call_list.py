"""The kernel calls that ops have been lowered to so far, and which of them share a phase."""

from typing import Any

from spmd.kernels import ops
from spmd.kernels.calls import PlannedCall, transfer_calls
from spmd.kernels.communicator import Channel
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.workspace import Activations, Workspace
from spmd.kernels.formats import Matrix
from spmd.kernels.runtime.abi import Kernel, LongPtr, pointer, record


class CallList:
    op: ops.Op  # that is being lowered

    def __init__(self, workspace: Workspace) -> None:
        self.planned: list[PlannedCall] = []
        self.scratch_bytes = abi.MIN_SCRATCH_BYTES
        self.workspace, self.inputs = workspace, workspace.inputs
        # The last quantisation of activations, while only matmuls of it have followed.
        self.quantized: abi.QuantizeArgs | None = None
        self.multiplied: Activations | None = None  # the last call's input, if it is a matmul
        self.elementwise: tuple[LongPtr, int] | None = None  # the last call's rows and width
        self._changed: list[ops.Buffer] = []  # by the last calls, if they touched nothing else
        self.sorted: ops.Experts | None = None  # whose slots are up to date

    def add(self, kernel: Kernel, args: Any, grain: int = abi.ROW_GRAIN, units: int = 1) -> None:
        """Every argument record starts with the count that its tasks are cut from."""
        self.planned.append(PlannedCall(self.op, kernel, record(args), args[0], grain, units))
        self._forget_last_call()

    def add_elementwise(self, kernel: Kernel, args: Any, width: int, head_width: int = 1) -> None:
        """Such calls are fused while their tasks are alike, which a head cut in two is not."""
        shape = (args.rows, width) if abi.TASK_COLUMNS % head_width == 0 else None
        if shape and shape == self.elementwise:
            self.planned[-1] = self.planned[-1]._replace(fuses=True)
        self.add(kernel, args, 1, row_tasks(width))
        self.elementwise = shape

    def add_in_place(self, x: ops.Buffer, kernel: Kernel, args: Any, *tasks: int) -> None:
        """Such calls need no barrier between them while their buffers differ."""
        beside = [] if x in self._changed else self._changed
        if beside:
            self.overlap_last_call()
        self.add(kernel, args, *tasks)
        self._changed = [*beside, x]

    def add_transfer(self, op: ops.Collective, channel: Channel) -> None:
        rows = self.workspace.buffer(op.x).rows
        self.planned += transfer_calls(op, rows, channel, self.workspace.memory)
        self._forget_last_call()

    def need_scratch(self, size: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, size)

    def overlap_last_call(self) -> None:
        self.planned[-1] = self.planned[-1]._replace(overlaps=True)

    def _forget_last_call(self) -> None:
        self.quantized, self.multiplied, self.elementwise, self._changed = None, None, None, []


def native(function: str, *constants: Any) -> Kernel:
    return Kernel(f"spmd.kernels.cpu.native.{function}", constants)


def row_tasks(width: int) -> int:
    return -(-width // abi.TASK_COLUMNS)


def super_scales(matrix: Matrix) -> tuple[Any, int, int]:
    """Returns the super-scales' address, and their strides between strips and along one."""
    if matrix.supers is None:
        return 0, 0, 0
    return pointer(matrix.supers), matrix.supers.strides[0], matrix.supers.strides[1]
