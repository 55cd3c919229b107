"""A layer with its norms and its residual connection. A decoder layer has two of these."""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.kernels.formats import LANES
from spmd.models.builder import Builder
from spmd.models.layers.attention import Attention
from spmd.models.layers.gated_delta_net import GatedDeltaNet
from spmd.models.layers.latent_attention import LatentAttention
from spmd.models.layers.linear import Linear
from spmd.models.layers.mlp import Mlp
from spmd.models.layers.mlp_and_moe import MlpAndMoe
from spmd.models.layers.moe import Moe
from spmd.models.layers.norm import RmsNorm
from spmd.models.layers.per_layer_embedding import PerLayerEmbedding
from spmd.models.tensors import Axis, Tensor
from spmd.record import Record

AnyLayer = Attention | LatentAttention | GatedDeltaNet | Mlp | Moe | MlpAndMoe | Linear


class Sublayer(Record, frozen=True):
    """residual += residual_scale * post_norm(layer(pre_norm(residual)))"""

    layer: AnyLayer
    pre_norm: RmsNorm | None = None
    post_norm: RmsNorm | None = None
    residual_scale: float = 1.0
    per_layer: PerLayerEmbedding | None = None  # which is added next
    has_layer_scalar: bool = False  # whether the residual stream is scaled by a weight at the end

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        if self.pre_norm:
            yield self.pre_norm.tensor(hidden)
        for tensor in self.layer.tensors(hidden):
            yield tensor.after_norm(self.pre_norm.role) if self.pre_norm else tensor
        if self.post_norm:
            yield self.post_norm.tensor(hidden)
        if self.per_layer:
            yield from self.per_layer.layer_tensors(hidden)
        if self.has_layer_scalar:
            yield Tensor("layer_scalar", Axis(1, LANES))

    def forward(self, b: Builder) -> None:
        x = self.pre_norm.forward(b, b.residual) if self.pre_norm else b.residual
        y = self.layer.forward(b, x)
        if self.post_norm:
            y = self.post_norm.forward(b, y)
        b.emit(ops.Add(y, b.residual, self.residual_scale))
        if self.per_layer:
            self.per_layer.add_to_layer(b)
        if self.has_layer_scalar:
            b.emit(ops.Scale(b.residual, b.weight("layer_scalar")))
