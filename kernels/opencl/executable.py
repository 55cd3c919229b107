"""A Program bound to an OpenCL device."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import Candidates, Capacity, Segment, TopKFilter, Weights
from spmd.kernels.calls import call_table, empty_timeline
from spmd.kernels.communicator import Communicator
from spmd.kernels.formats import Floats
from spmd.kernels.opencl.commands import Commands
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.inputs import Inputs
from spmd.kernels.opencl.launcher import Launcher
from spmd.kernels.opencl.lowering import MAX_CANDIDATES, Lowering
from spmd.kernels.opencl.shapes import Shapes
from spmd.kernels.opencl.workspace import Workspace
from spmd.kernels.runtime.compiler import Compiler
from spmd.kernels.runtime.pool import FOLLOW, LEAD, Pool


class OpenClExecutable:
    def __init__(
        self,
        program: ops.Program,
        weights: Weights,
        capacity: Capacity,
        compiler: Compiler,
        device: Device,
        shapes: Shapes,
        communicator: Communicator | None = None,
        times_kernels: bool = False,
        beside: "OpenClExecutable | None" = None,
    ) -> None:
        self._queue, self._result = device.queue, program.result
        self._channel = communicator.channels[0] if communicator else None
        self._workspace = workspace = Workspace(device, weights, capacity)
        if beside:
            workspace.share_matrices(beside._workspace)
        self._inputs = inputs = Inputs(device, capacity, program)
        self._commands = commands = Commands(device, times_kernels)
        self._candidates = device.host_array((capacity.outputs, 1 + MAX_CANDIDATES, 2), np.int32)

        lowering = Lowering(Launcher(device, shapes, workspace, inputs, commands), self._channel)
        first, result, last = program.ops[0], program.result, program.ops[-1]
        commands.copy(first, "Write", inputs.buffer, inputs.words, inputs.used, 4)
        lowering.lower(program.ops)
        rows = inputs.unfiltered if result.rows is ops.Rows.OUTPUTS else inputs.counts
        logits = workspace.buffer(result), workspace.staging(result)
        commands.copy(last, "Read", *logits, rows, result.row_bytes)
        if result.width and result.rows is ops.Rows.OUTPUTS:
            candidates = device.allocate(self._candidates.nbytes, "a step's candidates")
            lowering.top_k_filter(result, candidates)
            row_bytes = self._candidates[0].nbytes
            commands.copy(last, "Read", candidates, self._candidates, inputs.filtered, row_bytes)
        commands.end(last)

        kernels = [LEAD, FOLLOW, *(call.kernel for call in commands.calls)]
        addresses = compiler.load([*kernels, *(communicator.kernels if communicator else ())])
        self._table, self._pool = call_table(commands.calls, addresses), Pool(addresses, 1, 64)
        self.timeline, self.formats = empty_timeline(commands.calls), workspace.formats

    def write(self, buffer: ops.Buffer, values: Floats) -> None:
        if values.size:
            cl.enqueue_copy(
                self._queue, self._workspace.buffer(buffer), np.ascontiguousarray(values)
            )

    def read(self, buffer: ops.Buffer) -> Floats:
        values = np.empty((self._inputs.counts[buffer.rows], buffer.width), np.float32)
        if values.size:
            cl.enqueue_copy(self._queue, values, self._workspace.buffer(buffer))
        return values

    def run(self, batch: Sequence[Segment]) -> Floats:
        return self._step(batch, ())

    def run_filtered(
        self, batch: Sequence[Segment], top_k_filters: Sequence[TopKFilter]
    ) -> Floats | list[Candidates]:
        logits = self._step(batch, top_k_filters)
        if not logits.size:
            return logits
        candidates = self._candidates[: len(top_k_filters)]
        if candidates[:, 0, 0].max() > MAX_CANDIDATES:  # too many ties, so all logits are read
            cl.enqueue_copy(self._queue, logits, self._workspace.buffer(self._result))
            return logits
        found = []
        for row, top_k_filter in zip(candidates, top_k_filters, strict=True):
            pairs = row[1 : 1 + row[0, 0]]  # the first entry is their number
            columns, values = pairs[np.argsort(pairs[:, 0])].T
            ids = columns.astype(np.intp) + top_k_filter.first_id
            found.append(Candidates(ids, values.view(np.float32)))
        return found

    def close(self) -> None:
        """Frees device memory now, since the garbage collector cannot tell when it is short."""
        self._pool.close()
        self._table = self._table[:0]  # its calls name what is freed
        self._commands.release()
        self._workspace.release()

    def _step(self, batch: Sequence[Segment], top_k_filters: Sequence[TopKFilter]) -> Floats:
        self._inputs.fill(batch, top_k_filters)
        if self._channel:
            self._channel.prepare(self._inputs.counts.tolist())
        self._pool.step(self._table, self.timeline.clock)
        self._commands.check()
        self._commands.to_device_time(self.timeline.clock)
        return self._workspace.staging(self._result)[: self._inputs.counts[self._result.rows]]
