"""Every family, and finding the one that a source is of."""

from collections.abc import Iterable
from pkgutil import resolve_name

from spmd.errors import UserError
from spmd.models.family import Family
from spmd.models.gguf_keys import Keys

# Where several share a GGUF architecture, the last one that claims a file reads it.
FAMILIES = (
    "llama:Llama",
    "mistral:Mistral",
    "ministral:Ministral",
    "mixtral:Mixtral",
    "mistral3:Ministral3",
    "mistral3:Mistral3",
    "qwen2:Qwen2",
    "qwen3:Qwen3",
    "qwen3_moe:Qwen3Moe",
    "qwen3_next:Qwen3Next",
    "qwen3_5:Qwen35",
    "qwen3_5:Qwen35Moe",
    "qwen3_5:Qwen35Text",
    "qwen3_5:Qwen35MoeText",
    "granite:Granite",
    "granite_moe:GraniteMoe",
    "granite4:Granite4",
    "deci:Deci",
    "smollm3:SmolLM3",
    "olmo2:Olmo2",
    "glm4_moe:Glm4Moe",
    "deepseek_v3:DeepseekV3",
    "kimi_k2:KimiK2",
    "kimi_k2:KimiK25",
    "glm4_moe_lite:Glm4MoeLite",
    "minimax_m2:MiniMaxM2",
    "gemma3:Gemma3",
    "gemma3:Gemma3Text",
    "gpt_oss:GptOss",
    "gemma4:Gemma4",
    "gemma4:Gemma4Text",
    "gemma4:Gemma4Unified",
    "gemma4:Gemma4UnifiedText",
)


def all_families() -> list[type[Family]]:
    return [resolve_name(f"{__package__}.{each}") for each in FAMILIES]


def gguf_families() -> list[type[Family]]:
    """A subclass must name an architecture itself, or it would take over its parent's files."""
    return [each for each in all_families() if "gguf_architecture" in vars(each)]


def family_of_config(model_type: object) -> type[Family]:
    for family in all_families():
        if family.model_type == model_type:
            return family
    raise _unsupported(model_type, (each.model_type for each in all_families()))


def family_of_gguf(architecture: str, keys: Keys) -> type[Family]:
    for family in reversed(gguf_families()):
        if family.gguf_architecture == architecture and family.claims_gguf(keys):
            return family
    raise _unsupported(architecture, (each.gguf_architecture for each in gguf_families()))


def _unsupported(name: object, known: Iterable[str]) -> UserError:
    names = ", ".join(dict.fromkeys(known))
    return UserError(f"architecture {str(name)!r:.60} is not supported; use {names}")
