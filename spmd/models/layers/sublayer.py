"""A layer with its norms and its residual connection. A decoder layer has two of these."""

from collections.abc import Iterator

from spmd.kernels import ops
from spmd.models.builder import Builder
from spmd.models.layers.attention import Attention
from spmd.models.layers.gated_delta_net import GatedDeltaNet
from spmd.models.layers.linear import Linear
from spmd.models.layers.mlp import Mlp
from spmd.models.layers.moe import Moe
from spmd.models.layers.norm import RmsNorm
from spmd.models.tensors import Tensor
from spmd.record import Record

AnyLayer = Attention | GatedDeltaNet | Mlp | Moe | Linear


class Sublayer(Record, frozen=True):
    """residual += residual_scale * post_norm(layer(pre_norm(residual)))"""

    layer: AnyLayer
    pre_norm: RmsNorm | None = None
    post_norm: RmsNorm | None = None
    residual_scale: float = 1.0

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        if self.pre_norm:
            yield self.pre_norm.tensor(hidden)
        for tensor in self.layer.tensors(hidden):
            if self.pre_norm and tensor.is_column_parallel:
                tensor = tensor._replace(input_norm=self.pre_norm.role)
            yield tensor
        if self.post_norm:
            yield self.post_norm.tensor(hidden)

    def forward(self, b: Builder) -> None:
        x = self.pre_norm.forward(b, b.residual) if self.pre_norm else b.residual
        y = self.layer.forward(b, x)
        if self.post_norm:
            y = self.post_norm.forward(b, y)
        b.emit(ops.Add(y, b.residual, self.residual_scale))
