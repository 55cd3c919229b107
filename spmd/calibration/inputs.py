"""Recording what each matrix of a sublayer is multiplied by."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
        self._widths: dict[ops.Buffer, int] = {}
        self._readers: dict[ops.Buffer, list[Tensor]] = {}
        self._experts: _ExpertInputs | None = None
        for op in own:
            match op:
                case ops.Matmul() if op.weight in matrices:
                    self._readers[self._copy(op.x)].append(matrices[op.weight])
                case ops.HeadMatmul():
                    self._readers[self._copy(op.x, op.heads)].append(matrices[op.weight])
                case ops.GatedMatmul():
                    self._readers[self._copy(op.x)] += matrices[op.gate], matrices[op.up]
                case ops.ExpertGatedMatmul():
                    x, gated = self._copy(op.x), (matrices[op.gate], matrices[op.up])
                    op = replace(op, out=_kept(op.out))
                case ops.ExpertMatmul():
                    op = replace(op, x=_kept(op.x))
                    self._experts = _ExpertInputs(x, gated, op, matrices[op.weight])
            self.ops.append(op)

    def _copy(self, x: ops.Buffer, heads: int = 1) -> ops.Buffer:
        """Heads that have a matrix each share one Hessian."""
        if (copy := _kept(x)) not in self._hessians:
            self.ops.append(ops.Copy(x, copy))
            self._hessians[copy], self._readers[copy] = Hessian(x.width // heads), []
            self._widths[copy] = x.width // heads
        return copy

    def record(self, executable: Executable, scale: float) -> None:
        """Adds the rows of the step that has just run, whose errors count `scale` times."""
        for buffer, hessian in self._hessians.items():
            hessian.add(
                executable.read(buffer).reshape(-1, self._widths[buffer]) * np.float32(scale)
            )
        if self._experts:
            self._experts.record(executable, scale)

    def jobs(self) -> Iterator[Job]:
        """Yields each matrix with its error feedback, which is computed only then."""
        for buffer, tensors in self._readers.items():
            if tensors:
                feedback = self._hessians[buffer].feedback()
                yield from (Job(tensor, 0, feedback) for tensor in tensors)
        if self._experts:
            yield from self._experts.jobs(self._hessians[self._experts.x].estimate())


class _Routed(NamedTuple):
    """The rows of one step that went to one expert."""

    x: Floats  # the whole step's, which its experts share
    rows: NDArray[np.intp]
    inner: Floats
    scales: Floats


class _ExpertInputs:
    """Keeps the rows themselves, which take less room than a Hessian for each expert."""

    def __init__(
        self, x: ops.Buffer, gated: Sequence[Tensor], op: ops.ExpertMatmul, down: Tensor
    ) -> None:
        self.x, self._gated, self._op, self._down = x, gated, op, down
        self._routed: dict[int, list[_Routed]] = defaultdict(list)

    def record(self, executable: Executable, scale: float) -> None:
        op, active = self._op, self._op.experts.active
        ids, weights = (executable.read(each)[:, :active] for each in (op.experts.ids, op.weights))
        x, slots = (executable.read(each) * np.float32(scale) for each in (self.x, op.x))
        for expert in np.unique(ids):  # the order of the slots
            rows, choices = np.nonzero(ids == expert)
            inner, slots = slots[: len(rows)], slots[len(rows) :]
            self._routed[int(expert)].append(_Routed(x, rows, inner, weights[rows, choices]))

    def jobs(self, prior: list[Floats]) -> Iterator[Job]:
        """`prior` is the Hessian of all the layer's rows, whichever experts they went to."""
        for expert in range(self._op.experts.count):
            outer, inner = Hessian(self.x.width), Hessian(self._op.x.width)
            for each in self._routed[expert]:
                outer.add(each.x[each.rows], each.scales)
                inner.add(each.inner, each.scales)
            feedback = outer.feedback(prior)
            yield from (Job(tensor, expert, feedback) for tensor in self._gated)
            yield Job(self._down, expert, inner.feedback())


def _kept(buffer: ops.Buffer) -> ops.Buffer:
    return replace(buffer, name=f"kept {buffer.name}")
