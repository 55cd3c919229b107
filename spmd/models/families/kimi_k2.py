"""Kimi K2, which is DeepSeek V3 in another shape, and the text part of Kimi K2.5."""

from collections.abc import Mapping
from typing import Any

from spmd.errors import UserError
from spmd.models.families.deepseek_v3 import DeepseekV3
from spmd.models.family import Family, SourceHints, text_config
from spmd.models.tensor_names import text_name

VISION = "vision_tower", "mm_projector"


class KimiK2(DeepseekV3, kw_only=True):
    model_type = "kimi_k2"


class KimiK25(Family, kw_only=True):
    model_type = "kimi_k25"

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], hints: SourceHints) -> Family:
        text = text_config(raw)
        if text.get("model_type", "kimi_k2") not in (KimiK2.model_type, DeepseekV3.model_type):
            raise UserError(f"a text model of type {text['model_type']!r:.60} is not supported")
        return KimiK2.from_config(text, hints)

    @classmethod
    def checkpoint_name(cls, stored: str) -> str | None:
        name = text_name(stored, VISION)
        return name and super().checkpoint_name(name)
