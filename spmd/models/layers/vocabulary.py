"""The two ends of a model: tokens into the residual stream, and logits out of it."""

from collections.abc import Iterator

from spmd.kernels.ops import Buffer, SoftCap
from spmd.models.builder import Builder
from spmd.models.layers.norm import RmsNorm
from spmd.models.layers.per_layer_embedding import PerLayerEmbedding
from spmd.models.tensors import Axis, Sensitivity, Tensor
from spmd.record import Record


class Embedding(Record, frozen=True):
    vocabulary: int
    scale: float = 1.0
    per_layer: PerLayerEmbedding | None = None

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        rows = Axis.of_strips(self.vocabulary)
        yield Tensor("embedding", rows, Axis.whole(hidden), Sensitivity.LOW)
        if self.per_layer:
            yield from self.per_layer.embedding_tensors(hidden)

    def forward(self, b: Builder) -> None:
        b.embed("embedding", self.scale, b.residual)
        if self.per_layer:
            self.per_layer.embed(b)


class LmHead(Record, frozen=True):
    vocabulary: int
    norm: RmsNorm
    tied: bool  # whether the embedding is also the output matrix
    scale: float = 1.0
    soft_cap: float | None = None  # logits become soft_cap * tanh(logits / soft_cap)

    @property
    def role(self) -> str:
        return "embedding" if self.tied else "output"

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        yield self.norm.tensor(hidden)
        shape = Axis.of_strips(self.vocabulary), Axis.whole(hidden)
        yield Tensor(self.role, *shape, Sensitivity.HIGH, input_norm=self.norm.role)

    def forward(self, b: Builder) -> Buffer:
        """The logits of this rank's part of the vocabulary."""
        logits = b.logits(self.norm.forward(b, b.residual, self.scale), self.role)
        if self.soft_cap and logits.width:
            b.emit(SoftCap(logits, self.soft_cap))
        return logits
