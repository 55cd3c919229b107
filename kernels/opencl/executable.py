"""A Program bound to an OpenCL device."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import Candidates, Capacity, Segment, Sieve, Weights
from spmd.kernels.cpu.calls import call_table, empty_timeline
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.pool import FOLLOW, LEAD, Pool
from spmd.kernels.formats import Floats
from spmd.kernels.link import Link
from spmd.kernels.opencl.commands import Commands
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.inputs import Inputs
from spmd.kernels.opencl.lowering import MOST_PICKED, Lowering
from spmd.kernels.opencl.shapes import Shapes
from spmd.kernels.opencl.workspace import Workspace


class OpenClExecutable:
    def __init__(
        self,
        program: ops.Program,
        weights: Weights,
        capacity: Capacity,
        compiler: Compiler,
        device: Device,
        shapes: Shapes,
        link: Link | None = None,
        times_kernels: bool = False,
    ) -> None:
        self._queue, self._result = device.queue, program.result
        self._channel = link.channels[0] if link else None
        self._workspace = workspace = Workspace(device, weights, capacity)
        self._inputs = inputs = Inputs(device, capacity, program.frequencies)
        self._commands = commands = Commands(device, times_kernels)
        self._picked = np.zeros((capacity.outputs, 1 + MOST_PICKED, 2), np.int32)

        lowering = Lowering(device, shapes, workspace, inputs, commands, self._channel)
        first, result, last = program.ops[0], program.result, program.ops[-1]
        commands.copy(first, "Write", inputs.buffer, inputs.words, inputs.used, 4)
        for op in program.ops:
            lowering.lower(op)
        rows = inputs.unsifted if result.rows is ops.Rows.OUTPUTS else inputs.counts
        logits = workspace.buffer(result), workspace.staging(result)
        commands.copy(last, "Read", *logits, rows, result.row_bytes)
        if result.width and result.rows is ops.Rows.OUTPUTS:
            picked = device.allocate(self._picked.nbytes, "a step's candidates")
            lowering.sift(result, picked)
            commands.copy(last, "Read", picked, self._picked, inputs.sifted, self._picked[0].nbytes)
        commands.end(last)

        kernels = [LEAD, FOLLOW, *(call.kernel for call in commands.calls)]
        addresses = compiler.load([*kernels, *(link.kernels if link else ())])
        self._table, self._pool = call_table(commands.calls, addresses), Pool(addresses, 1, 64)
        self.timeline = empty_timeline(commands.calls)

    def write(self, buffer: ops.Buffer, values: Floats) -> None:
        if values.size:
            cl.enqueue_copy(
                self._queue, self._workspace.buffer(buffer), np.ascontiguousarray(values)
            )

    def run(self, batch: Sequence[Segment]) -> Floats:
        return self._step(batch, ())

    def sift(self, batch: Sequence[Segment], sieves: Sequence[Sieve]) -> Floats | list[Candidates]:
        logits = self._step(batch, sieves)
        if not logits.size:
            return logits
        picked = self._picked[: len(sieves)]
        if picked[:, 0, 0].max() > MOST_PICKED:  # a great many ties
            cl.enqueue_copy(self._queue, logits, self._workspace.buffer(self._result))
            return logits
        found = []
        for row, sieve in zip(picked, sieves, strict=True):
            columns, values = row[1 + np.argsort(row[1 : 1 + row[0, 0], 0])].T
            found.append(
                Candidates(columns.astype(np.intp) + sieve.first_id, values.view(np.float32))
            )
        return found

    def close(self) -> None:
        self._pool.close()

    def _step(self, batch: Sequence[Segment], sieves: Sequence[Sieve]) -> Floats:
        self._inputs.fill(batch, sieves)
        if self._channel:
            self._channel.prepare(self._inputs.counts.tolist())
        self._pool.step(self._table, self.timeline.clock)
        self._commands.check()
        self._commands.to_device_time(self.timeline.clock)
        return self._workspace.staging(self._result)[: self._inputs.counts[self._result.rows]]
