"""A PEFT adapter's adapter_config.json."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from spmd.errors import UserError

Rank = Annotated[int, Meta(ge=1, le=1 << 16)]

# These concern only training, or say what the adapter's own tensors show. PEFT turns
# `fan_in_fan_out` off for the linear layers that every family has.
PASSED_OVER = {
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config"),
}
ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    # The others, such as PiSSA and LoftQ, change the base model's weights too.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
FIRST_WITH_STACKS = 0, 19  # before this release, the factors of fused experts were transposed


class LoraConfig(Struct):
    r: Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    ensure_weight_tying: bool = False
    target_parameters: list[str] | None = None
    peft_version: str | None = None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return float(alpha / rank ** (0.5 if self.use_rslora else 1))


def read_lora_config(raw: Mapping[str, Any]) -> LoraConfig:
    for key, values in ACCEPTED.items():
        if raw.get(key) not in values:
            raise UserError(f"{key}={raw.get(key)!r:.60} is not supported")
    for key, value in raw.items():  # every further option is off when it is empty
        if value and key not in {*PASSED_OVER, *ACCEPTED, *LoraConfig.__struct_fields__}:
            raise UserError(f"{key:.60}={value!r:.60} is not supported")
    config = msgspec.convert(raw, LoraConfig)
    version = tuple(map(int, re.findall(r"\d{1,9}", config.peft_version or "")[:2]))
    if config.target_parameters and version < FIRST_WITH_STACKS:
        raise UserError("target_parameters is supported only from PEFT 0.19 on")
    return config


def _by_pattern[T](patterns: Mapping[str, T] | None, module: str, usual: T) -> T:
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise UserError(f"the pattern {pattern!r:.60} is invalid: {error}") from None
    return usual
