"""A GGUF file's keys as a Hugging Face config. Each is followed, harmless, or refused."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from spmd.errors import UserError
from spmd.models.rope import RopeScaling, yarn_gain

type Keys = Mapping[str, Any]  # without their architecture's prefix
MtpLayers = Annotated[int, Meta(ge=0, le=16)]

# The config field of each key that any family may have.
COMMON_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "feed_forward_length": "intermediate_size",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "context_length": "max_position_embeddings",
    "rope.freq_base": "rope_theta",
}
EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
ROPE_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",  # the older key
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
SCORING_FUNCTIONS = {1: "softmax", 2: "sigmoid"}  # by `expert_gating_func`
YARN_ATTN_FACTOR = "rope.scaling.yarn_attn_factor"
HEAD_SIZE_KEYS = ("rope.dimension_count", "attention.value_length")
# Keys that change the arithmetic unless they have one of these values, or the family reads them.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "attention.sliding_window": (0,),
    "attention.scale": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "nextn_predict_layers": (0,),
}
# These change no logits, or size tensors that are checked or refused in their own right.
HARMLESS_PREFIXES = (
    "vocab_size",
    "tensor_data_layout",
    "pooling_type",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "use_parallel_residual",  # llama.cpp reads it only for GPT-NeoX
    "ssm.",
)


def config_from_keys(architecture: str, keys: Keys, own: Mapping[str, str]) -> dict[str, Any]:
    """`own` gives the config field of each key that only this family reads."""
    fields = COMMON_KEYS | dict(own)
    _check_keys(architecture, keys, {*fields, *ROPE_KEYS, *HEAD_SIZE_KEYS, YARN_ATTN_FACTOR})
    # A key that GGUF leaves out means no such feature, not transformers' default.
    config: dict[str, Any] = {"head_dim": None, "num_key_value_heads": None, "rope_theta": 1e4}
    config |= {field: keys[key] for key, field in fields.items() if key in keys}
    config["rope_scaling"] = _rope_scaling(keys)
    if "scoring_func" in config:
        gating = msgspec.convert(config["scoring_func"], int)
        config["scoring_func"] = SCORING_FUNCTIONS.get(gating, f"function {gating}")
    if heads := msgspec.convert(keys.get("nextn_predict_layers", 0), MtpLayers):
        # GGUF counts multi-token heads among the layers.
        config["num_hidden_layers"] = msgspec.convert(keys.get("block_count"), int) - heads
    return config


def check_head_size(architecture: str, keys: Keys, head_dim: int, rotary_size: int) -> None:
    for key, size in zip(HEAD_SIZE_KEYS, (rotary_size, head_dim), strict=True):
        if keys.get(key, size) != size:
            raise UserError(f"{architecture}.{key}={keys[key]!r:.40} differs from the head size")


def _check_keys(architecture: str, keys: Keys, read: Collection[str]) -> None:
    """A key that we would pass over may mean arithmetic that we would skip."""
    for key, value in keys.items():
        if not (key in read or key.startswith(HARMLESS_PREFIXES) or value in NEUTRAL.get(key, ())):
            raise UserError(f"{architecture}.{key:.60}={value!r:.40} is not supported")


def _rope_scaling(keys: Keys) -> dict[str, Any] | None:
    rope = {field: keys[key] for key, field in reversed(ROPE_KEYS.items()) if key in keys}
    kind = rope.setdefault("rope_type", "linear")
    if kind == "none" or (kind == "linear" and rope.get("factor") in (None, 0, 1)):
        return None
    if kind == "yarn" and YARN_ATTN_FACTOR in keys:
        _check_attn_factor(msgspec.convert(keys[YARN_ATTN_FACTOR], float), rope)
    return rope


def _check_attn_factor(value: float, rope: dict[str, Any]) -> None:
    """The converter writes two keys of a config to this one, and llama.cpp reads neither.

    transformers takes `attention_factor` for YaRN's whole gain, and passes `attn_factor` over.
    The usual gain is right if the value is that gain, or its inverse: DeepSeek's `attn_factor`.
    """
    gain = yarn_gain(msgspec.convert(rope, RopeScaling))
    if not any(math.isclose(value, known, rel_tol=1e-4) for known in (gain, 1 / gain)):
        raise UserError(
            f"{YARN_ATTN_FACTOR}={value:g} may or may not scale attention, and the file does not "
            "say which; use the model's checkpoint"
        )
