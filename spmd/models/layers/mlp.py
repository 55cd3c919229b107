"""The gated MLP: SwiGLU, or GeGLU."""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.models.builder import Builder
from spmd.models.layers.base import Layer
from spmd.models.tensors import Axis, Sensitivity, Tensor


class Mlp(Layer, frozen=True, tag="mlp"):
    width: int
    activation: ops.Activation = "silu"
    limit: float | None = None  # see `ops.GatedMatmul`

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        inner = Axis.of_panels(self.width)
        yield Tensor("gate", inner, Axis.whole(hidden), Sensitivity.LOW)
        yield Tensor("up", inner, Axis.whole(hidden), Sensitivity.LOW)
        yield Tensor("down", Axis.of_strips(hidden), inner)

    def forward(self, b: Builder, x: ops.Buffer) -> ops.Buffer:
        inner = b.gated_column_parallel(x, "gate", "up", self.activation, limit=self.limit)
        return b.row_parallel(inner, "down")

    def describe(self) -> str:
        return f"{self.width} wide"
