"""MiniMax-M2: a sigmoid router, rope on half of each head, and norms across all heads.

Its config speaks of multi-token heads, but they were not published.
"""

from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from spmd.models.families.mixtral import BLOCK_SPARSE_MOE
from spmd.models.family import Count, Family, Length, Width
from spmd.models.gguf_keys import EXPERT_KEYS
from spmd.models.layers.attention import Attention
from spmd.models.layers.moe import Moe
from spmd.models.rope import Positive
from spmd.models.tensor_names import Names, in_checkpoint, with_names


class MiniMaxM2(Family, kw_only=True):
    model_type = "minimax_m2"
    gguf_architecture = "minimax-m2"
    gguf_permuted: ClassVar = ()
    gguf_keys: ClassVar = EXPERT_KEYS | {
        "expert_gating_func": "scoring_func",
        "rope.dimension_count": "rotary_dim",
    }

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    intermediate_size: Width | None = 1536
    max_position_embeddings: Length = 196608
    rope_theta: Positive = 5e6
    num_local_experts: Count = 256
    num_experts: Count | None = None  # the other name for it
    num_experts_per_tok: Count = 8
    partial_rotary_factor: float | None = None
    rotary_dim: Count | None = None  # the older way to say it
    # transformers passes these over, but the model's own code follows them.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: bool = True
    use_qk_norm: bool = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    attn_type_list: list[Literal[1]] | None = None  # 0 is lightning attention
    shared_intermediate_size: Literal[0] = 0
    sliding_window: None = None

    def checkpoint_names(self) -> Names:
        modules = "block_sparse_moe", "mlp"
        bias = [name for m in modules for name in in_checkpoint(f"{m}.e_score_correction_bias")]
        return with_names(super().checkpoint_names(), **BLOCK_SPARSE_MOE, selection_bias=(*bias,))

    def attention(self, index: int, **changes: Any) -> Attention:
        qk_norm = "across_heads" if self.use_qk_norm else None
        return super().attention(index, qk_norm=qk_norm, **changes)

    def rotary_size(self, index: int) -> int:
        factors = self.scaling.partial_rotary_factor, self.partial_rotary_factor
        if self.rotary_dim and factors == (None, None):
            return self.rotary_dim
        return self.part_of_head(index, self.partial_rotary_factor)

    def ffn(self, index: int) -> Moe:
        experts = self.num_experts or self.num_local_experts
        moe = self.moe(self.intermediate_size, experts, self.num_experts_per_tok)
        return replace(moe, scoring="sigmoid", has_selection_bias=self.use_routing_bias)
