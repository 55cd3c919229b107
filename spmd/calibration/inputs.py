"""Recording what each matrix of a sublayer is multiplied by."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from spmd.calibration.hessians import Hessian
from spmd.io.rounding import Job
from spmd.kernels import ops
from spmd.kernels.backend import Executable
from spmd.kernels.formats import Floats
from spmd.models.tensors import Tensor


class Inputs:
    """`ops` are the sublayer's, with a copy of each input, since later ops may overwrite it."""

    def __init__(self, own: Sequence[ops.Op], matrices: Mapping[str, Tensor]) -> None:
        self.ops: list[ops.Op] = []
        self._hessians: dict[ops.Buffer, Hessian] = {}
        self._readers: dict[ops.Buffer, list[Tensor]] = {}
        self._experts: _ExpertInputs | None = None
        for op in own:
            match op:
                case ops.Matmul() if op.weight in matrices:
                    self._readers[self._copy(op.x)].append(matrices[op.weight])
                case ops.GatedMatmul():
                    self._readers[self._copy(op.x)] += matrices[op.gate], matrices[op.up]
                case ops.ExpertGatedMatmul():
                    x, gated = self._copy(op.x), (matrices[op.gate], matrices[op.up])
                    op = replace(op, out=_kept(op.out))
                case ops.ExpertMatmul():
                    op = replace(op, x=_kept(op.x))
                    self._experts = _ExpertInputs(x, gated, op, matrices[op.weight])
            self.ops.append(op)

    def _copy(self, x: ops.Buffer) -> ops.Buffer:
        if (copy := _kept(x)) not in self._hessians:
            self.ops.append(ops.Copy(x, copy))
            self._hessians[copy], self._readers[copy] = Hessian(x.width), []
        return copy

    def record(self, executable: Executable) -> None:
        """Adds the rows of the step that has just run."""
        for buffer, hessian in self._hessians.items():
            hessian.add(executable.read(buffer))
        if self._experts:
            self._experts.record(executable)

    def jobs(self) -> Iterator[Job]:
        """Yields each matrix with its error feedback, which is computed only then."""
        for buffer, tensors in self._readers.items():
            if tensors:
                feedback = self._hessians[buffer].feedback()
                yield from (Job(tensor, 0, feedback) for tensor in tensors)
        if self._experts:
            yield from self._experts.jobs(self._hessians[self._experts.x].estimate())


class _ExpertInputs:
    """Keeps the rows themselves, which take less room than a Hessian for each expert."""

    def __init__(
        self, x: ops.Buffer, gated: Sequence[Tensor], op: ops.ExpertMatmul, down: Tensor
    ) -> None:
        self.x, self._gated, self._op, self._down = x, gated, op, down
        self._steps: list[tuple[Floats, Floats, Floats, Floats]] = []

    def record(self, executable: Executable) -> None:
        op, active = self._op, self._op.experts.active
        ids, weights = (executable.read(each)[:, :active] for each in (op.experts.ids, op.weights))
        self._steps.append((ids, weights, executable.read(self.x), executable.read(op.x)))

    def jobs(self, prior: list[Floats]) -> Iterator[Job]:
        """`prior` is the Hessian of all the layer's rows, whichever experts they went to."""
        for expert in range(self._op.experts.count):
            scales, outer, inner = [], [], []
            for ids, weights, x, slots in self._steps:
                rows, choices = np.nonzero(ids == expert)
                scales.append(weights[rows, choices])
                outer.append(x[rows])
                inner.append(slots[(ids < expert).sum() :][: len(rows)])  # sorted by expert
            for tensors, seen, guess in (self._gated, outer, prior), ([self._down], inner, None):
                hessian = Hessian(seen[0].shape[1])
                hessian.add(np.concatenate(seen), np.concatenate(scales))
                feedback = hessian.feedback(guess)
                yield from (Job(tensor, expert, feedback) for tensor in tensors)


def _kept(buffer: ops.Buffer) -> ops.Buffer:
    return replace(buffer, name=f"kept {buffer.name}")
