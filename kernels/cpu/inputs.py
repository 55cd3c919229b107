"""A step's batch, laid out where the kernels read it."""

from collections.abc import Sequence

import numpy as np

from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.cpu.abi import Group
from spmd.kernels.cpu.cache_rows import CacheRows
from spmd.kernels.ops import Cache, Program, Rows
from spmd.kernels.step_rows import StepRows


class Inputs(StepRows):
    def __init__(self, capacity: Capacity, program: Program) -> None:
        super().__init__(capacity, program)
        # For each kind of row: all of them as one group, and whether there are any.
        self.groups = np.zeros((len(Rows), len(Group._fields)), np.int64)
        self.group_counts = np.zeros(len(Rows), np.int64)
        self.counts = self.groups[:, Group._fields.index("rows")]
        self.routed = np.zeros((len(Rows), 2), np.int64)  # slots and groups of an MoE layer
        self.by_head = np.zeros_like(self.routed)  # and of a HeadMatmul
        self.every_row = np.arange(capacity.rows, dtype=np.int64)
        self.output_of_row = np.zeros(capacity.rows, np.int64)  # any, if it is not an output
        kinds = {(cache.group, cache.shard) for cache in program.caches}
        self._cache_rows = {(group, shard): CacheRows(capacity, shard) for group, shard in kinds}

    def cache_rows(self, cache: Cache) -> CacheRows:
        return self._cache_rows[cache.group, cache.shard]

    def fill(self, batch: Sequence[Segment]) -> tuple[int, int]:
        self.counts[:] = rows, outputs = super().fill(batch)
        self.group_counts[:], self.routed[:], self.by_head[:] = (rows > 0, outputs > 0), 0, 0
        self.output_of_row[self.output_rows[:outputs]] = self.every_row[:outputs]
        for (group, _), own in self._cache_rows.items():
            own.fill(
                batch, self.page_tables[group], self.slots[group, :rows], self.positions[:rows]
            )
        return rows, outputs
