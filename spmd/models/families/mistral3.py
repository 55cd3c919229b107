"""The text part of Mistral 3's models with vision: Mistral Small 3.1 and 3.2, and Ministral 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from spmd.errors import UserError
from spmd.models.families.mistral import Mistral
from spmd.models.family import Count, Family, Length, SourceHints, text_config
from spmd.models.gguf_keys import Keys
from spmd.models.rope import Positive, Rope, RopeScaling
from spmd.models.tensor_names import text_name

VISION = "vision_tower", "multi_modal_projector"


class QueryScaling(RopeScaling):
    llama_4_scaling_beta: float | None = None
    max_position_embeddings: int | None = None  # unused


DEFAULT_SCALING = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
DEFAULT_SCALING |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Ministral3(Family, kw_only=True):
    """Its queries grow with the log of their position, as Llama 4's do."""

    model_type = "ministral3"
    gguf_architecture = "mistral3"
    gguf_keys: ClassVar = {
        "attention.temperature_scale": "llama_4_scaling_beta",
        "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    }

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Length = 262144
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    rope_scaling: QueryScaling | None = None
    rope_parameters: QueryScaling | None = msgspec.field(
        default_factory=lambda: msgspec.convert(DEFAULT_SCALING, QueryScaling)
    )
    sliding_window: Length | None = None

    @classmethod
    def config_from_gguf(cls, keys: Keys) -> dict[str, Any]:
        config = super().config_from_gguf(keys) | {"rope_parameters": None}
        own = {name: config.pop(name) or None for name in cls.gguf_keys.values() if name in config}
        return config | {"rope_scaling": (config["rope_scaling"] or {}) | {"mscale": 1.0} | own}

    def rope(self, index: int) -> Rope:
        rope, scaling = self.make_rope(index, self.rope_base, self.scaling), self.scaling
        if not (isinstance(scaling, QueryScaling) and scaling.llama_4_scaling_beta):
            return rope
        period = int(scaling.need("original_max_position_embeddings"))
        return replace(rope, query_beta=scaling.llama_4_scaling_beta, query_period=max(period, 1))

    def window(self, index: int) -> int | None:
        return self.sliding_window


class Mistral3(Family, kw_only=True):
    """A wrapper, whose `text_config` is a Mistral or a Ministral 3."""

    model_type = "mistral3"

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], hints: SourceHints) -> Family:
        text = text_config(raw)
        families: dict[str, type[Family]] = {"mistral": Mistral, "ministral3": Ministral3}
        if not (family := families.get(str(text.get("model_type", "mistral")))):
            raise UserError(f"a text model of type {text['model_type']!r:.60} is not supported")
        return family.from_config(text, hints)

    @classmethod
    def checkpoint_name(cls, stored: str) -> str | None:
        name = text_name(stored, VISION)
        return name and super().checkpoint_name(name)
