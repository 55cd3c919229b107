"""OLMo 2: norms come after each sublayer, and queries and keys are normed across all heads."""

from typing import Any, ClassVar

from spmd.models.family import Family
from spmd.models.layers.attention import Attention
from spmd.models.layers.sublayer import AnyLayer, Sublayer
from spmd.models.rope import Positive
from spmd.models.tensor_names import Names, in_checkpoint, with_names


class Olmo2(Family, kw_only=True):
    model_type = "olmo2"
    gguf_architecture = "olmo2"
    gguf_permuted: ClassVar = ()

    rms_norm_eps: Positive = 1e-5

    def checkpoint_names(self) -> Names:
        return with_names(
            super().checkpoint_names(),
            attention_post_norm=in_checkpoint("post_attention_layernorm.weight"),
            ffn_post_norm=in_checkpoint("post_feedforward_layernorm.weight"),
        )

    def sublayer(self, name: str, layer: AnyLayer) -> Sublayer:
        return Sublayer(layer, post_norm=self.norm(f"{name}_post_norm"))

    def attention(self, index: int, **changes: Any) -> Attention:
        return super().attention(index, qk_norm="across_heads", **changes)
