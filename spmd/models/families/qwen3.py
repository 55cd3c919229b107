"""Qwen3: a norm on each query head and each key head."""

from typing import Any

from spmd.models.families.qwen2 import Qwen
from spmd.models.family import Count
from spmd.models.layers.attention import Attention


class Qwen3(Qwen, kw_only=True):
    model_type = "qwen3"
    gguf_architecture = "qwen3"

    head_dim: Count | None = 128

    def attention(self, index: int, **changes: Any) -> Attention:
        return super().attention(index, qk_norm="per_head", **changes)
