"""Granite 3: a Llama with multipliers on its embedding, scores, residual branches and logits."""

from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec.structs import replace

from spmd.models.family import Family
from spmd.models.gguf_keys import Keys
from spmd.models.layers.sublayer import AnyLayer, Sublayer
from spmd.models.layers.vocabulary import Embedding, LmHead
from spmd.models.rope import Positive, Rope


class Granite(Family, kw_only=True):
    model_type = "granite"
    gguf_architecture = "granite"
    gguf_keys: ClassVar[Mapping[str, str]] = {
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "attention.scale": "attention_multiplier",
        "logit_scale": "logits_scaling",
        "rope.scaling.finetuned": "gguf_has_rope",
    }

    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive | None = 1.0
    logits_scaling: Positive = 1.0
    gguf_has_rope: bool = True

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        return {"attention_multiplier": None} | super().config_from_gguf(keys)

    def embedding(self) -> Embedding:
        return Embedding(self.vocab_size, self.embedding_multiplier)

    def lm_head(self) -> LmHead:
        return replace(super().lm_head(), scale=1 / self.logits_scaling)

    def sublayer(self, name: str, layer: AnyLayer) -> Sublayer:
        return replace(super().sublayer(name, layer), residual_scale=self.residual_multiplier)

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.gguf_has_rope else None

    def score_scale(self, index: int) -> float:
        return self.attention_multiplier or super().score_scale(index)
