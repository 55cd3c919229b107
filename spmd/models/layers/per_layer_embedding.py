"""Per-layer embeddings, as in Gemma 4's E sizes: a token brings a small input for every layer.

Their matrices are small, so every rank holds them whole, and a layer needs no further sync.
"""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.kernels.formats import BLOCK
from spmd.models.builder import Builder
from spmd.models.layers.norm import RmsNorm
from spmd.models.tensors import Axis, Sensitivity, Tensor, round_up
from spmd.record import Record


class PerLayerEmbedding(Record, frozen=True):
    """With a part for each layer:

    inputs = (table[token] * sqrt(size) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2)
    residual += post_norm(output(activation(gate(residual)) * inputs[layer]))

    A norm of x / c equals a norm of x with epsilon * c ** 2, which is how both divisions are done.
    """

    vocabulary: int
    layers: int
    size: int
    activation: ops.Activation
    epsilon: float

    @property
    def inputs(self) -> ops.Buffer:
        """They go through a pipeline with the residual stream."""
        return ops.Buffer("per-layer inputs", self._axis(self.layers).length)

    def embedding_tensors(self, hidden: int) -> Iterator[Tensor]:
        every = self._axis(self.layers)
        yield Tensor("per_layer_embedding", Axis.of_strips(self.vocabulary), every, is_lazy=True)
        yield Tensor("per_layer_projection", every, Axis.whole(hidden), Sensitivity.HIGH)
        yield Tensor("per_layer_norm", self._axis())

    def embed(self, b: Builder) -> None:
        """Fills `inputs`, while the residual stream holds the tokens' embeddings."""
        b.embed("per_layer_embedding", self.size**0.5, self.inputs)
        projected, epsilon = b.local(b.residual, "per_layer_projection"), self.epsilon
        part = self._axis().length, self.size, epsilon * b.residual.width
        b.emit(ops.GatedNorm(projected, None, b.weight("per_layer_norm"), *part))
        b.emit(ops.Add(projected, self.inputs))

    def layer_tensors(self, hidden: int) -> Iterator[Tensor]:
        yield Tensor("per_layer_gate", self._axis(), Axis.whole(hidden), Sensitivity.HIGHEST)
        yield Tensor("per_layer_output", Axis.whole(hidden), self._axis(), Sensitivity.HIGHEST)
        yield self._post_norm.tensor(hidden)

    def add_to_layer(self, b: Builder) -> None:
        own = b.buffer("layer's input", self._axis().length)
        b.emit(ops.Copy(self.inputs, own, b.layer * own.width))
        gate = b.local(b.residual, "per_layer_gate")
        b.emit(ops.ActivateAndMul(gate, own, self.activation))
        b.emit(ops.Add(self._post_norm.forward(b, b.local(gate, "per_layer_output")), b.residual))

    @property
    def _post_norm(self) -> RmsNorm:
        return RmsNorm("per_layer_post_norm", 2 * self.epsilon)

    def _axis(self, layers: int = 1) -> Axis:
        return Axis(self.size, round_up(self.size, BLOCK), layers)
