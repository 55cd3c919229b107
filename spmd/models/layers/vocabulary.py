"""The two ends of a model: tokens into the residual stream, and logits out of it."""

from collections.abc import Iterator

from spmd.kernels.ops import Buffer
from spmd.models.builder import Builder
from spmd.models.layers.norm import RmsNorm
from spmd.models.tensors import Axis, Sensitivity, Tensor
from spmd.record import Record


class Embedding(Record, frozen=True):
    vocabulary: int
    scale: float = 1.0

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        rows = Axis.of_strips(self.vocabulary)
        yield Tensor("embedding", rows, Axis.whole(hidden), Sensitivity.LOW)

    def forward(self, b: Builder) -> None:
        b.embed("embedding", self.scale)


class LmHead(Record, frozen=True):
    vocabulary: int
    norm: RmsNorm
    tied: bool  # whether the embedding is also the output matrix
    scale: float = 1.0

    @property
    def role(self) -> str:
        return "embedding" if self.tied else "output"

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        yield self.norm.tensor(hidden)
        shape = Axis.of_strips(self.vocabulary), Axis.whole(hidden)
        yield Tensor(self.role, *shape, Sensitivity.HIGH, input_norm=self.norm.role)

    def forward(self, b: Builder) -> Buffer:
        """The logits of this rank's part of the vocabulary."""
        return b.logits(self.norm.forward(b, b.residual, self.scale), self.role)
