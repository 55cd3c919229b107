"""GLM-4.7-Flash: DeepSeek V3 with other defaults, and a list of the layers that have experts."""

from typing import Any, Literal

from spmd.models.families.deepseek_v3 import DeepseekV3
from spmd.models.family import Count, CountOrZero, Length, Width
from spmd.models.gguf_keys import Keys
from spmd.models.rope import Positive

VOCABULARY = 154880


class Glm4MoeLite(DeepseekV3, kw_only=True):
    model_type = "glm4_moe_lite"
    gguf_architecture = "deepseek2"

    intermediate_size: Width | None = 10240
    max_position_embeddings: Length = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Width | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    moe_intermediate_size: Width = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    first_k_dense_replace: CountOrZero = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @classmethod
    def claims_gguf(cls, keys: Keys) -> bool:
        """Its first files name no scoring function, so llama.cpp too knows it by its sizes."""
        return keys.get("vocab_size") == VOCABULARY

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        return super().config_from_gguf({"expert_gating_func": 2, **keys})

    def is_dense(self, index: int) -> bool:
        self.check_per_layer(self.mlp_layer_types)
        if self.mlp_layer_types and index < self.num_hidden_layers:
            return self.mlp_layer_types[index] == "dense"
        return super().is_dense(index)
