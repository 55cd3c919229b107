"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and alternating windows."""

from typing import Any, ClassVar

from msgspec.structs import replace

from spmd.errors import UserError
from spmd.kernels.ops import SWIGLU_ALPHA
from spmd.models.family import Count, Family, Length, Width
from spmd.models.gguf_keys import EXPERT_KEYS, Keys
from spmd.models.layers.attention import Attention
from spmd.models.layers.mlp import Mlp
from spmd.models.layers.moe import Moe
from spmd.models.rope import Positive, RopeScaling
from spmd.models.selections import Selector, all_rows, alternate, of_each_expert
from spmd.models.tensor_names import Name, Names, in_checkpoint, in_gguf, with_names

YARN = RopeScaling("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class GptOss(Family, kw_only=True):
    model_type = "gpt_oss"
    gguf_architecture = "gpt-oss"
    gguf_keys: ClassVar = EXPERT_KEYS | {
        "expert_feed_forward_length": "intermediate_size",
        "attention.sliding_window": "sliding_window",
    }
    gguf_permuted = ()

    head_dim: Count | None = 64
    num_key_value_heads: Count | None = 8
    intermediate_size: Width = 2880
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Length = 131072
    rope_theta: Positive = 150000.0
    attention_bias: bool = True
    sliding_window: Length | None = 128
    num_local_experts: Count = 128
    num_experts: Count | None = None  # the other name for it
    num_experts_per_tok: Count = 4
    swiglu_alpha: float = SWIGLU_ALPHA
    swiglu_limit: Positive = 7.0

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        config = super().config_from_gguf(keys)
        scaling = config["rope_scaling"] or {"rope_type": "default"}
        # The published files are older than the key that says so.
        return config | {"rope_scaling": {"truncate": False} | scaling}

    def checkpoint_names(self) -> Names:
        return with_names(
            super().checkpoint_names(),
            router=in_checkpoint("mlp.router.weight"),
            router_bias=in_checkpoint("mlp.router.bias"),
            expert_gate=_experts("gate_up_proj", alternate(0)),
            expert_up=_experts("gate_up_proj", alternate(1)),
            expert_down=_experts("down_proj"),
            expert_gate_bias=in_checkpoint("mlp.experts.gate_up_proj_bias", of_each_expert(2, 0)),
            expert_up_bias=in_checkpoint("mlp.experts.gate_up_proj_bias", of_each_expert(2, 1)),
            expert_down_bias=in_checkpoint("mlp.experts.down_proj_bias", of_each_expert()),
        )

    def gguf_names(self) -> Names:
        return with_names(
            super().gguf_names(),
            ffn_norm=in_gguf("post_attention_norm.weight"),
            router_bias=in_gguf("ffn_gate_inp.bias"),
            expert_gate_bias=in_gguf("ffn_gate_exps.bias", of_each_expert()),
            expert_up_bias=in_gguf("ffn_up_exps.bias", of_each_expert()),
            expert_down_bias=in_gguf("ffn_down_exps.bias", of_each_expert()),
        )

    def attention(self, index: int, **changes: Any) -> Attention:
        biases = dict.fromkeys(("has_biases", "has_output_bias"), self.attention_bias)
        return super().attention(index, has_sinks=True, **biases | changes)

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index, by_default=index % 2 == 0) else None

    def ffn(self, index: int) -> Moe:
        experts = self.num_experts or self.num_local_experts
        usual = self.moe(self.intermediate_size, experts, self.num_experts_per_tok)
        return replace(usual, has_biases=True)

    def mlp(self, width: int | None) -> Mlp:
        """As in transformers, `hidden_act` means nothing here."""
        if self.swiglu_alpha != SWIGLU_ALPHA:
            raise UserError(f"swiglu_alpha={self.swiglu_alpha} is not supported")
        return Mlp(width or self.intermediate_size, "swiglu_oai", self.swiglu_limit)

    @property
    def scaling(self) -> RopeScaling:
        return super().scaling if self.rope_scaling or self.rope_parameters else YARN


def _experts(name: str, rows: Selector = all_rows) -> tuple[Name]:
    (usual,) = in_checkpoint(f"mlp.experts.{name}", rows)
    return (usual._replace(is_transposed=True),)
