"""One square matrix, which DeciLM puts in place of some attention and MLP layers."""

from collections.abc import Iterator

from spmd.kernels.ops import Buffer
from spmd.models.builder import Builder
from spmd.models.layers.base import Layer
from spmd.models.tensors import Axis, Tensor


class Linear(Layer, frozen=True, tag="linear"):
    role: str

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        yield Tensor(self.role, Axis.of_strips(hidden), Axis.of_panels(hidden))

    def forward(self, b: Builder, x: Buffer) -> Buffer:
        return b.row_parallel(x, self.role, input_is_parallel=False)

    def describe(self) -> str:
        return "linear"
