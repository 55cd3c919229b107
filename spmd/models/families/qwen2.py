"""Qwen2 and 2.5: biases on queries, keys and values, and an optional window in the later layers."""

from typing import Any, ClassVar

from spmd.models.family import Family, Length
from spmd.models.layers.attention import Attention


class Qwen(Family, kw_only=True):
    """What all generations share."""

    gguf_permuted: ClassVar = ()

    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = 4096
    max_window_layers: int = 28

    def window(self, index: int) -> int | None:
        slides = self.slides(index, by_default=index >= self.max_window_layers)
        return self.sliding_window if self.use_sliding_window and slides else None

    def layer_type(self, index: int) -> str:
        """`use_sliding_window` can turn off the windows that `layer_types` names."""
        return "sliding_attention" if self.slides(index, by_default=False) else "full_attention"


class Qwen2(Qwen, kw_only=True):
    model_type = "qwen2"
    gguf_architecture = "qwen2"

    attention_bias: bool | None = None  # it has them, whatever this says

    def attention(self, index: int, **changes: Any) -> Attention:
        return super().attention(index, has_biases=True, **changes)
