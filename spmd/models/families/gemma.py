"""What Gemma 3 and 4 share: norms on both sides of each sublayer, and rope by layer type."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from spmd.errors import UserError
from spmd.models.family import Count, Family, Length, SourceHints, Width, text_config
from spmd.models.gguf_keys import Keys
from spmd.models.layers.attention import Attention
from spmd.models.layers.sublayer import AnyLayer, Sublayer
from spmd.models.layers.vocabulary import Embedding, LmHead
from spmd.models.rope import Positive, Rope, RopeScaling, scale_rope
from spmd.models.spec import ModelSpec
from spmd.models.tensor_names import Names, in_checkpoint, with_names

LayerType = Literal["sliding_attention", "full_attention"]

TOWERS = re.compile(r"(model\.)?(vision_|audio_|embed_vision\.|embed_audio\.|multi_modal_proj)")
TEXT_PREFIX = re.compile(r"^(model\.language_model|language_model\.model)\.")
PATTERN_KEY = "attention.sliding_window_pattern"
GGUF_KEYS = {
    "attention.sliding_window": "sliding_window",
    PATTERN_KEY: "sliding_window_pattern",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
}


class Gemma(Family, kw_only=True):
    gguf_keys: ClassVar[Mapping[str, str]] = GGUF_KEYS
    gguf_permuted: ClassVar = ()

    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    intermediate_size: Width | None = 9216
    hidden_activation: str = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = None
    sliding_window_pattern: Count = 6  # every so many layers, one has no window
    final_logit_softcapping: Positive | None = None
    rope_parameters: dict[LayerType, RopeScaling | None] | None = None  # type: ignore[assignment]
    # Before `rope_parameters`, these and `rope_scaling` said the same.
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4

    def __post_init__(self) -> None:
        self.hidden_act = self.hidden_activation

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], hints: SourceHints) -> Family:
        if (cap := raw.get("attn_logit_softcapping")) is not None:
            raise UserError(f"attn_logit_softcapping={cap!r:.60} is not supported")
        return super().from_config(text_config(raw) if "text_config" in raw else raw, hints)

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        config = super().config_from_gguf(keys)
        for name in "sliding_window", "final_logit_softcapping":
            config[name] = config.get(name) or None
        if isinstance(keys.get(PATTERN_KEY), list):
            slides = config.pop("sliding_window_pattern")
            config["layer_types"] = [f"{'sliding' if n else 'full'}_attention" for n in slides]
        return config

    @classmethod
    def checkpoint_name(cls, stored: str) -> str | None:
        stored = TEXT_PREFIX.sub("model.", stored).removeprefix("language_model.")
        return None if TOWERS.match(stored) else super().checkpoint_name(stored)

    def checkpoint_names(self) -> Names:
        names = with_names(
            super().checkpoint_names(),
            attention_post_norm=in_checkpoint("post_attention_layernorm.weight"),
            ffn_post_norm=in_checkpoint("post_feedforward_layernorm.weight"),
        )
        return {**names, "ffn_norm": in_checkpoint("pre_feedforward_layernorm.weight")}

    def spec(self) -> ModelSpec:
        """Its configs state the context that their scaling has reached."""
        return replace(super().spec(), context=self.max_position_embeddings)

    def embedding(self) -> Embedding:
        return Embedding(self.vocab_size, self.hidden_size**0.5)

    def lm_head(self) -> LmHead:
        return replace(super().lm_head(), soft_cap=self.final_logit_softcapping)

    def sublayer(self, name: str, layer: AnyLayer) -> Sublayer:
        return Sublayer(layer, self.norm(f"{name}_norm"), self.norm(f"{name}_post_norm"))

    def attention(self, index: int, **changes: Any) -> Attention:
        return super().attention(index, qk_norm="per_head", **changes)

    def rope(self, index: int) -> Rope:
        if not self.window(index):
            return self.make_rope(index, self.rope_base, self.scaling)
        scaling = self._rope_parameters("sliding_attention")
        base = scaling.rope_theta or self.rope_local_base_freq
        return scale_rope(self.rotary_size(index), base, self.max_position_embeddings, scaling)

    def rotary_size(self, index: int) -> int:
        scaling = self._rope_parameters("sliding_attention") if self.window(index) else self.scaling
        factor = 1 if scaling.partial_rotary_factor is None else scaling.partial_rotary_factor
        if factor != 1 and not (scaling.kind == "proportional" and 0 < factor < 1):
            raise UserError(f"partial_rotary_factor={factor} is not supported")
        return self.head_size(index)

    def window(self, index: int) -> int | None:
        by_default = (index + 1) % self.sliding_window_pattern != 0
        return self.sliding_window if self.slides(index, by_default) else None

    @property
    def scaling(self) -> RopeScaling:
        """That of the layers without a window."""
        own = self._rope_parameters("full_attention")
        if not (older := self.rope_scaling):
            return own
        return replace(older, rope_theta=older.rope_theta or own.rope_theta)

    def _rope_parameters(self, layer_type: LayerType) -> RopeScaling:
        return (self.rope_parameters or {}).get(layer_type) or RopeScaling()
