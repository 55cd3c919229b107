"""RMS norm."""

from spmd.kernels import ops
from spmd.models.builder import Builder
from spmd.models.tensors import Axis, Tensor
from spmd.record import Record


class RmsNorm(Record, frozen=True):
    role: str
    epsilon: float

    def tensor(self, hidden: int) -> Tensor:
        return Tensor(self.role, Axis.whole(hidden))

    def forward(
        self, b: Builder, x: ops.Buffer, gain: float = 1.0, name: str = "normed"
    ) -> ops.Buffer:
        out = b.buffer(name, x.width)
        b.emit(ops.AddNorm(x, None, b.weight(self.role), self.epsilon, out, gain=gain))
        return out
