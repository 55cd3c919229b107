"""SmolLM3: a Llama in which every fourth layer has no rope."""

from typing import ClassVar

from spmd.errors import UserError
from spmd.models.family import Count, Family, Length
from spmd.models.rope import Positive, Rope


class SmolLM3(Family, kw_only=True):
    model_type = "smollm3"
    gguf_architecture = "smollm3"
    gguf_keys: ClassVar = {"attention.rope_pattern": "no_rope_layers"}

    num_key_value_heads: Count | None = 4
    max_position_embeddings: Length = 32768
    rope_theta: Positive = 2e6
    tie_word_embeddings: bool = True
    no_rope_layers: list[int | bool] | None = None  # despite its name, 1 is a layer with rope
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Length | None = None

    def rope(self, index: int) -> Rope | None:
        if self.no_rope_layers is None:
            return super().rope(index) if (index + 1) % self.no_rope_layer_interval else None
        if index >= len(self.no_rope_layers):
            raise UserError(f"no_rope_layers says nothing of layer {index}")
        return super().rope(index) if self.no_rope_layers[index] else None

    def window(self, index: int) -> int | None:
        slides = self.slides(index, by_default=not self.rope(index))
        return self.sliding_window if self.use_sliding_window and slides else None
