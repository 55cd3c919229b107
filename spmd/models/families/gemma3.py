"""Gemma 3, without vision."""

from typing import Any

from spmd.errors import UserError
from spmd.models.families.gemma import Gemma
from spmd.models.family import Length, Width
from spmd.models.gguf_keys import Keys
from spmd.models.rope import Positive
from spmd.models.tensor_names import Names, one_plus, with_changes

LAYERS_OF_27B = 62
VISION_KEYS = "vision.", "mm."  # Google's QAT files have these, without their tensors


class Gemma3(Gemma, kw_only=True):
    model_type = "gemma3"
    gguf_architecture = "gemma3"

    vocab_size: Width = 262208
    sliding_window: Length | None = 4096
    query_pre_attn_scalar: Positive | None = 256

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        if "rope.freq_base" not in keys:
            raise UserError(
                "it has no gemma3.rope.freq_base, which Ollama's files leave out; "
                "use a GGUF file that was made for llama.cpp"
            )
        text = {key: value for key, value in keys.items() if not key.startswith(VISION_KEYS)}
        return super().config_from_gguf(text) | {"query_pre_attn_scalar": None}

    def checkpoint_names(self) -> Names:
        names = super().checkpoint_names()
        norms = [role for role in names if role.endswith("_norm")]
        return with_changes(names, norms, lambda name: name._replace(convert=one_plus))

    def score_scale(self, index: int) -> float:
        """GGUF has no key for it, so llama.cpp knows the one exception by its depth."""
        usual = self.head_size(index)
        if self.num_hidden_layers == LAYERS_OF_27B:
            usual = max(self.hidden_size // self.num_attention_heads, 1)
        return float((self.query_pre_attn_scalar or usual) ** -0.5)


class Gemma3Text(Gemma3, kw_only=True):
    model_type = "gemma3_text"
