"""Mixtral: a Mistral with a mixture of experts."""

from typing import Annotated, ClassVar

from msgspec import Meta

from spmd.models.family import Count, Family, Length
from spmd.models.gguf_keys import EXPERT_KEYS, Keys
from spmd.models.layers.moe import Moe
from spmd.models.rope import Positive
from spmd.models.tensor_names import Names, in_checkpoint, with_names

BLOCK_SPARSE_MOE: Names = {
    "router": in_checkpoint("block_sparse_moe.gate.weight"),
    "expert_gate": in_checkpoint("block_sparse_moe.experts.{expert}.w1.weight"),
    "expert_up": in_checkpoint("block_sparse_moe.experts.{expert}.w3.weight"),
    "expert_down": in_checkpoint("block_sparse_moe.experts.{expert}.w2.weight"),
}


class Mixtral(Family, kw_only=True):
    model_type = "mixtral"
    gguf_architecture = "llama"
    gguf_keys: ClassVar = EXPERT_KEYS | {"attention.sliding_window": "sliding_window"}

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072
    rope_theta: Positive = 1e6
    rms_norm_eps: Positive = 1e-5
    sliding_window: Annotated[int, Meta(ge=0, le=1 << 30)] | None = None
    num_local_experts: Count = 8
    num_experts: Count | None = None  # the newer name
    num_experts_per_tok: Count = 2

    @classmethod
    def claims_gguf(cls, keys: Keys) -> bool:
        return bool(keys.get("expert_count"))

    def checkpoint_names(self) -> Names:
        return with_names(super().checkpoint_names(), **BLOCK_SPARSE_MOE)

    def window(self, index: int) -> int | None:
        return self.sliding_window or None

    def ffn(self, index: int) -> Moe:
        experts = self.num_experts or self.num_local_experts
        return self.moe(self.intermediate_size, experts, self.num_experts_per_tok)
