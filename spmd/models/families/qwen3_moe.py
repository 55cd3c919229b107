"""Qwen3's mixtures of experts, in which some layers may be dense."""

from typing import Any, ClassVar

from spmd.models.families.qwen3 import Qwen3
from spmd.models.family import Count, Family, Width
from spmd.models.gguf_keys import EXPERT_KEYS, Keys
from spmd.models.layers.sublayer import AnyLayer
from spmd.models.tensor_names import EXPERTS_APART, Names, with_names


class Qwen3Moe(Qwen3, kw_only=True):
    model_type = "qwen3_moe"
    gguf_architecture = "qwen3moe"
    gguf_keys: ClassVar = EXPERT_KEYS | {
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_weights_norm": "norm_topk_prob",
    }

    head_dim: Count | None = None
    num_experts: Count | None = None
    num_local_experts: Count | None = 128  # the other name for it
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Width | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        return {"norm_topk_prob": True} | super().config_from_gguf(keys)

    def checkpoint_names(self) -> Names:
        return with_names(super().checkpoint_names(), **EXPERTS_APART)

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def layer_type(self, index: int) -> str:
        return Family.layer_type(self, index)

    def ffn(self, index: int) -> AnyLayer:
        experts = self.num_experts or self.num_local_experts
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        if is_dense or not experts:
            return super().ffn(index)
        width = self.moe_intermediate_size or self.intermediate_size
        return self.moe(width, experts, self.num_experts_per_tok, self.norm_topk_prob)
