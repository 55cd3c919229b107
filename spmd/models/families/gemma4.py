"""Gemma 4, without vision or audio: dense, with experts, and the E sizes."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spmd.errors import UserError
from spmd.models.families.gemma import GGUF_KEYS, Gemma, LayerType
from spmd.models.family import Count, CountOrZero, Length, Width
from spmd.models.gguf_keys import Keys
from spmd.models.layers.attention import Attention
from spmd.models.layers.mlp_and_moe import MlpAndMoe
from spmd.models.layers.per_layer_embedding import PerLayerEmbedding
from spmd.models.layers.sublayer import AnyLayer
from spmd.models.layers.vocabulary import Embedding
from spmd.models.rope import RopeScaling
from spmd.models.selections import section
from spmd.models.spec import DecoderLayer, ModelSpec
from spmd.models.tensor_names import Name, Names, in_checkpoint, in_gguf, with_names

DEFAULT_ROPES: dict[LayerType, RopeScaling] = {
    "sliding_attention": RopeScaling(),
    "full_attention": RopeScaling("proportional", partial_rotary_factor=0.25),
}
# By role: the name in a checkpoint's layer, and in a GGUF file's.
LAYER_NAMES = {
    "layer_scalar": ("layer_scalar", "layer_output_scale.weight"),
    "router": ("router.proj.weight", "ffn_gate_inp.weight"),
    "router_norm": ("router.scale", "ffn_gate_inp.scale"),
    "expert_scales": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "expert_norm": ("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
    "dense_post_norm": ("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
    "expert_post_norm": ("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
    "per_layer_gate": ("per_layer_input_gate.weight", "inp_gate.weight"),
    "per_layer_output": ("per_layer_projection.weight", "proj.weight"),
    "per_layer_post_norm": ("post_per_layer_input_norm.weight", "post_norm.weight"),
}
MODEL_NAMES = {
    "per_layer_embedding": ("embed_tokens_per_layer", "per_layer_token_embd"),
    "per_layer_projection": ("per_layer_model_projection", "per_layer_model_proj"),
    "per_layer_norm": ("per_layer_projection_norm", "per_layer_proj_norm"),
}
KV_TENSOR = re.compile(r"(?:model\.layers|blk)\.(\d{1,9})\.(?:self_attn\.|attn_)[kv][._]")
# The keys that give a head's size: in layers without a window, and in those with one.
FULL_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"
SLIDING_SIZES = tuple(f"{key}_swa" for key in FULL_SIZES)


class LayerConfig(Struct, forbid_unknown_fields=True):
    """What an entry of `per_layer_config` may change."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None
    intermediate_size: Width | None = None


class Gemma4(Gemma, kw_only=True):
    model_type = "gemma4"
    gguf_architecture = "gemma4"
    gguf_keys: ClassVar[Mapping[str, str]] = {
        **GGUF_KEYS,
        **dict.fromkeys(FULL_SIZES, "global_head_dim"),
        **dict.fromkeys(SLIDING_SIZES, "head_dim"),
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    }

    vocab_size: Width = 262144
    sliding_window: Length | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None  # only among image tokens
    attention_k_eq_v: bool = False
    per_layer_config: dict[str, LayerConfig] | None = None
    # Before `per_layer_config`, these gave the sizes of the layers without a window.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: CountOrZero | None = 256
    vocab_size_per_layer_input: int | None = 262144
    enable_moe_block: bool = False
    num_experts: CountOrZero | None = None
    top_k_experts: CountOrZero | None = None
    moe_intermediate_size: int | None = None

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        for same in FULL_SIZES, SLIDING_SIZES:
            if odd := [
                key for key in same if keys.get(key, keys.get(same[0])) != keys.get(same[0])
            ]:
                raise UserError(f"gemma4.{odd[0]}={keys[odd[0]]!r:.40} differs from the head size")
        config = super().config_from_gguf(keys)
        config.setdefault("hidden_size_per_layer_input", 0)
        layers: dict[str, dict[str, Any]] = {}
        for field in "num_key_value_heads", "intermediate_size":
            if isinstance(config.get(field), list):
                if len(values := config.pop(field)) != config.get("num_hidden_layers"):
                    raise UserError(f"{field} is given for {len(values)} layers, which is not all")
                for index, value in enumerate(values):
                    layers.setdefault(str(index), {})[field] = value
        # Proportional rope is plain rope here, with huge divisors in `rope_freqs`.
        return config | {
            "per_layer_config": layers,
            "rope_parameters": {},
            "enable_moe_block": bool(config.get("num_experts")),
            "vocab_size_per_layer_input": None,
        }

    def mtp_name(self, name: str) -> str | None:
        """Published files keep the unused keys and values of the layers that share a cache."""
        found = KV_TENSOR.match(name)
        return None if found and self._shares_kv(int(found[1])) else name

    def gguf_name(self, stored: str) -> str | None:
        return self.mtp_name(stored)

    def checkpoint_names(self) -> Names:
        def experts(role: str, fused: tuple[Name]) -> tuple[Name, ...]:
            return *fused, *in_checkpoint(f"experts.{{expert}}.{role}_proj.weight")

        return with_names(
            super().checkpoint_names(),
            expert_gate=experts("gate", in_checkpoint("experts.gate_up_proj", section(0))),
            expert_up=experts("up", in_checkpoint("experts.gate_up_proj", section(1))),
            expert_down=experts("down", in_checkpoint("experts.down_proj")),
            **{role: in_checkpoint(name) for role, (name, _) in LAYER_NAMES.items()},
            **{role: (Name(f"model.{name}.weight"),) for role, (name, _) in MODEL_NAMES.items()},
        )

    def gguf_names(self) -> Names:
        return with_names(
            super().gguf_names(),
            **{role: in_gguf(name) for role, (_, name) in LAYER_NAMES.items()},
            **{role: (Name(f"{name}.weight"),) for role, (_, name) in MODEL_NAMES.items()},
        )

    def spec(self) -> ModelSpec:
        if self.layer_types and not self.hints.is_converted:
            self.layer_types[-1] = "full_attention"  # as transformers forces it to be
        return super().spec()

    def embedding(self) -> Embedding:
        return replace(super().embedding(), per_layer=self._per_layer_embedding())

    def decoder_layer(self, index: int) -> DecoderLayer:
        layer, per_layer = super().decoder_layer(index), self._per_layer_embedding()
        assert layer.ffn
        norm = None if self.enable_moe_block else layer.ffn.pre_norm
        ffn = replace(layer.ffn, pre_norm=norm, per_layer=per_layer, has_layer_scalar=True)
        return replace(layer, ffn=ffn)

    def attention(self, index: int, **changes: Any) -> Attention:
        has_values = f"blk.{index}.attn_v.weight" in self.hints.gguf_tensors
        if not self.hints.is_converted:
            has_values = bool(self.window(index)) or not self.attention_k_eq_v
        return super().attention(
            index,
            kv_heads=self._kv_heads(index),
            has_value_norm=True,
            values_from_keys=not has_values and not self._shares_kv(index),
            kv_layer=self._kv_layer(index),
            **changes,
        )

    def ffn(self, index: int) -> AnyLayer:
        width = self._layer_config(index).intermediate_size or self.intermediate_size
        is_doubled = self.use_double_wide_mlp and self._shares_kv(index)
        dense = self.mlp(width and width * (1 + is_doubled))
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts):
            raise UserError("enable_moe_block needs num_experts and top_k_experts")
        width = msgspec.convert(self.moe_intermediate_size, Width)
        moe = self.moe(width, self.num_experts, self.top_k_experts)
        return MlpAndMoe(dense, replace(moe, has_expert_scales=True), self.rms_norm_eps)

    def slides(self, index: int, by_default: bool) -> bool:
        return super().slides(index, by_default and index < self.num_hidden_layers - 1)

    def head_size(self, index: int) -> int:
        size = self._layer_config(index).head_dim
        if not self.window(index) and (self.per_layer_config is None or self.hints.is_converted):
            size = self.global_head_dim
        return size or super().head_size(index)

    def score_scale(self, index: int) -> float:
        return 1.0

    def _rope_parameters(self, layer_type: LayerType) -> RopeScaling:
        if self.rope_parameters is None:
            return DEFAULT_ROPES[layer_type]
        return super()._rope_parameters(layer_type)

    def _layer_config(self, index: int) -> LayerConfig:
        """transformers pads the layers' numbers with zeros."""
        given = (self.per_layer_config or {}).items()
        return next((each for n, each in given if re.fullmatch(f"0*{index}", n)), LayerConfig())

    def _kv_heads(self, index: int) -> int:
        heads = self._layer_config(index).num_key_value_heads
        if self.per_layer_config is None and self.attention_k_eq_v and not self.window(index):
            heads = self.num_global_key_value_heads
        return heads or self.num_key_value_heads or self.num_attention_heads

    def _shares_kv(self, index: int) -> bool:
        return 0 < self.num_hidden_layers - index <= self.num_kv_shared_layers

    def _kv_layer(self, index: int) -> int | None:
        """The last layer of the same type that has keys and values of its own."""
        if not self._shares_kv(index):
            return None
        owners = (n for n in reversed(range(index)) if not self._shares_kv(n))
        owner = next((n for n in owners if self.window(n) == self.window(index)), None)
        if owner is None or any(
            size(owner) != size(index) for size in (self.head_size, self._kv_heads)
        ):
            raise UserError(f"layer {index} has no earlier layer whose KV cache it can share")
        return owner

    def _per_layer_embedding(self) -> PerLayerEmbedding | None:
        if not (size := self.hidden_size_per_layer_input):
            return None
        if (rows := self.vocab_size_per_layer_input) not in (None, self.vocab_size):
            raise UserError(f"vocab_size_per_layer_input={rows} differs from vocab_size")
        shape = self.vocab_size, self.num_hidden_layers, size
        return PerLayerEmbedding(*shape, self.mlp(size).activation, self.rms_norm_eps)


class Gemma4Text(Gemma4, kw_only=True):
    model_type = "gemma4_text"


class Gemma4Unified(Gemma4, kw_only=True):
    model_type = "gemma4_unified"

    max_position_embeddings: Length = 262144
    sliding_window: Length | None = 1024
    hidden_size_per_layer_input: CountOrZero | None = 0


class Gemma4UnifiedText(Gemma4Unified, kw_only=True):
    model_type = "gemma4_unified_text"
