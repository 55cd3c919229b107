"""Mistral: a Llama with a sliding window."""

from typing import ClassVar

from spmd.models.family import Count, Family, Length
from spmd.models.gguf_keys import Keys


class Mistral(Family, kw_only=True):
    model_type = "mistral"
    gguf_architecture = "llama"
    gguf_keys: ClassVar = {"attention.sliding_window": "sliding_window"}

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096

    @classmethod
    def claims_gguf(cls, keys: Keys) -> bool:
        return bool(keys.get("attention.sliding_window"))

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.slides(index, by_default=True) else None
