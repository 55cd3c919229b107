"""A Program bound to the CPU."""

from collections.abc import Sequence

import numpy as np

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment, TopKFilter, Weights
from spmd.kernels.calls import call_table, empty_timeline
from spmd.kernels.communicator import Channel, Communicator
from spmd.kernels.cpu.lowering import lower
from spmd.kernels.cpu.overlap import interleave, split_batch
from spmd.kernels.cpu.workspace import SequenceMemory, Workspace
from spmd.kernels.formats import Floats
from spmd.kernels.runtime.compiler import Compiler
from spmd.kernels.runtime.pool import FOLLOW, LEAD, Pool


class CpuExecutable:
    def __init__(
        self,
        program: ops.Program,
        weights: Weights,
        capacity: Capacity,
        compiler: Compiler,
        threads: int = 1,
        communicator: Communicator | None = None,
        beside: "CpuExecutable | None" = None,
    ) -> None:
        """It borrows the threads of `beside`, since two sets would spin on each other's cores."""
        self._communicator, self._result = communicator, program.result
        kept = SequenceMemory.allocate(program, capacity)
        self._micro_batches = [
            _MicroBatch(program, Workspace(program, weights, capacity, kept), channel)
            for channel in (communicator.channels if communicator else [None])
        ]
        whole, *second = (each.calls.planned for each in self._micro_batches)
        steps = [whole, *(list(interleave(whole, calls)) for calls in second)]
        kernels = [
            LEAD,
            FOLLOW,
            *(call.kernel for call in whole),
            *(communicator.kernels if communicator else ()),
        ]
        addresses = compiler.load(kernels)
        self._tables = [call_table(calls, addresses) for calls in steps]
        self._timelines = list(map(empty_timeline, steps))
        self.timeline, self._used = self._timelines[0], self._micro_batches[:1]
        scratch_bytes = self._micro_batches[0].calls.scratch_bytes
        if beside and beside._pool.scratch_bytes >= scratch_bytes:
            self._pool: Pool = beside._pool
        else:
            self._pool = Pool(addresses, threads, scratch_bytes)

    def write(self, buffer: ops.Buffer, values: Floats) -> None:
        self._micro_batches[0].workspace.memory(buffer)[: len(values)] = values

    def read(self, buffer: ops.Buffer) -> Floats:
        return np.concatenate([micro_batch.rows_of(buffer) for micro_batch in self._used])

    def run(self, batch: Sequence[Segment]) -> Floats:
        rows = sum(len(segment.tokens) for segment in batch)
        overlaps = self._communicator and self._communicator.overlaps(rows)
        parts = [part for part in split_batch(batch) if part] if overlaps else [batch]
        is_split = len(parts) > 1
        for micro_batch, part in zip(self._micro_batches, parts, strict=False):
            micro_batch.fill(part)
        self.timeline, self._used = self._timelines[is_split], self._micro_batches[: len(parts)]
        self._pool.step(self._tables[is_split], self.timeline.clock)
        return self.read(self._result) if is_split else self._used[0].rows_of(self._result)

    def run_filtered(self, batch: Sequence[Segment], top_k_filters: Sequence[TopKFilter]) -> Floats:
        return self.run(batch)  # the logits are in the host's memory already

    def close(self) -> None:
        self._pool.close()


class _MicroBatch:
    """The program lowered for one micro-batch, with activations and a channel of its own."""

    def __init__(self, program: ops.Program, workspace: Workspace, channel: Channel | None) -> None:
        self.workspace, self._channel = workspace, channel
        self.calls = lower(program, workspace, channel)  # the table points into its records

    def fill(self, batch: Sequence[Segment]) -> None:
        self.workspace.inputs.fill(batch)
        if self._channel:
            self._channel.prepare(self.workspace.inputs.counts.tolist())

    def rows_of(self, buffer: ops.Buffer) -> Floats:
        rows = self.workspace.inputs.counts[buffer.rows]
        return self.workspace.memory(buffer)[: rows * buffer.slots]
