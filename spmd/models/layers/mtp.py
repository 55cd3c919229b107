"""The input of a multi-token prediction (MTP) head: a token, and the hidden state before it."""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.models.builder import Builder
from spmd.models.layers.norm import RmsNorm
from spmd.models.layers.vocabulary import Embedding
from spmd.models.tensors import Axis, Tensor


def previous_hidden(hidden: int) -> ops.Buffer:
    """Is filled before each step with the hidden state of the position before each row."""
    return ops.Buffer("previous hidden", hidden)


class MtpEmbedding(Embedding, frozen=True, kw_only=True):
    """residual = projection(concat(embedding_norm(embedding), hidden_norm(previous hidden)))"""

    embedding_norm: RmsNorm
    hidden_norm: RmsNorm

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        yield from super().tensors(hidden)
        yield self.embedding_norm.tensor(hidden)
        yield self.hidden_norm.tensor(hidden)
        yield Tensor("mtp_projection", Axis.of_strips(hidden), Axis.of_panels(2 * hidden))

    def forward(self, b: Builder) -> None:
        super().forward(b)
        hidden = b.residual.width
        joined = b.buffer("joined", 2 * hidden)
        b.emit(ops.Copy(self.embedding_norm.forward(b, b.residual), joined))
        previous = self.hidden_norm.forward(b, previous_hidden(hidden))
        b.emit(ops.Copy(previous, joined, first_out_column=hidden))
        projected = b.row_parallel(joined, "mtp_projection", input_is_parallel=False)
        b.emit(ops.Copy(projected, b.residual))
