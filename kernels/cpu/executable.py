"""A Program bound to this processor."""

from collections.abc import Sequence

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment, Timing, Weights
from spmd.kernels.cpu.abi import Call, pointer
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.lowering import Link, Lowering
from spmd.kernels.cpu.pool import FOLLOW, LEAD, Pool
from spmd.kernels.cpu.workspace import Workspace
from spmd.kernels.formats import Floats


class CpuExecutable:
    def __init__(
        self,
        program: ops.Program,
        weights: Weights,
        capacity: Capacity,
        compiler: Compiler,
        threads: int = 1,
        link: Link | None = None,
    ) -> None:
        self._result = program.result
        self._workspace = Workspace(program, weights, capacity)
        # Kept, since the table points into its argument records.
        self._lowering = lowering = Lowering(program, self._workspace, link)
        addresses = compiler.load([LEAD, FOLLOW, *(call.kernel for call in lowering.calls)])
        table = [
            Call(addresses[c.kernel], pointer(c.args), c.rows, c.grain, c.units, c.overlaps)
            for c in lowering.calls
        ]
        self._is_sync = np.array([isinstance(call.op, ops.Collective) for call in lowering.calls])
        self._pool = Pool(table, addresses, threads, lowering.scratch_bytes)

    def memory(self, buffer: ops.Buffer) -> Floats:
        return self._workspace.memory(buffer)

    def run(self, batch: Sequence[Segment]) -> Floats:
        inputs = self._workspace.inputs
        inputs.fill(batch)
        self._pool.step()
        return self.memory(self._result)[: inputs.counts[self._result.rows]]

    def timing(self) -> Timing:
        milliseconds = np.diff(self._pool.clock) / 1e6
        sync = float(milliseconds @ self._is_sync)
        return Timing(float(milliseconds.sum()) - sync, sync)

    def close(self) -> None:
        self._pool.close()
