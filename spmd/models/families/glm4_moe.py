"""GLM-4.5 to 4.7: DeepSeek V3's experts and head, grouped KV heads, and rope on half a head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from spmd.models.families.deepseek_moe import DeepseekMoe
from spmd.models.family import Count, CountOrZero, Length, Width
from spmd.models.layers.attention import Attention
from spmd.models.rope import Positive
from spmd.models.tensor_names import Names, in_gguf, with_names


class Glm4Moe(DeepseekMoe, kw_only=True):
    model_type = "glm4_moe"
    gguf_architecture = "glm4moe"
    gguf_permuted: ClassVar = ()
    gguf_keys: ClassVar[Mapping[str, str]] = {
        **DeepseekMoe.gguf_keys,
        "rope.dimension_count": "gguf_rotary_size",
    }
    gguf_flags: ClassVar = {
        "attention_bias": "blk.0.attn_q.bias",
        "use_qk_norm": "blk.0.attn_q_norm.weight",
    }

    num_key_value_heads: Count | None = 8
    intermediate_size: Width | None = 10944
    max_position_embeddings: Length = 131072
    rms_norm_eps: Positive = 1e-5
    moe_intermediate_size: Width = 1408
    n_routed_experts: Count = 128
    first_k_dense_replace: CountOrZero = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0
    attention_bias: bool = False
    use_qk_norm: bool = False
    partial_rotary_factor: float | None = 0.5
    gguf_rotary_size: Count | None = None

    def gguf_names(self) -> Names:
        return with_names(super().gguf_names(), ffn_norm=in_gguf("post_attention_norm.weight"))

    def attention(self, index: int, **changes: Any) -> Attention:
        qk_norm = "per_head" if self.use_qk_norm else None
        return super().attention(index, has_biases=self.attention_bias, qk_norm=qk_norm, **changes)

    def rotary_size(self, index: int) -> int:
        return self.gguf_rotary_size or self.part_of_head(index, self.partial_rotary_factor)
