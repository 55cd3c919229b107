"""A GGUF model: its metadata as a config, and its tensors by role."""

import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from spmd.errors import UserError, about
from spmd.io.config import Count
from spmd.io.families import spec_from_converted
from spmd.io.rope import RopeScaling, yarn_gain
from spmd.io.sources.gguf_header import Metadata, keys_under, read_gguf
from spmd.io.sources.gguf_text import gguf_text
from spmd.io.sources.paths import gguf_parts
from spmd.io.sources.source import Names, Source, Text, find_tensors, interleave_heads
from spmd.io.sources.stored import Stored
from spmd.io.spec import ModelSpec

FAMILIES = {
    "llama": "mistral",  # which is Llama with an optional window
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "deci": "nemotron-nas",
}
CONFIG_KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "intermediate_size": "feed_forward_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "is_causal": "attention.causal",
    "max_position_embeddings": "context_length",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "norm_topk_prob": "expert_weights_norm",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
YARN_ATTN_FACTOR = "rope.scaling.yarn_attn_factor"
HEAD_SIZE_KEYS = ("rope.dimension_count", "attention.value_length")
# Keys that change the arithmetic, unless they have one of these values.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.scaling.finetuned": (True,),  # Granite's switch for rope as a whole
    "attention.sliding_window": (0,),
    "attention.scale": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "nextn_predict_layers": (0,),
}
# Those of them that an architecture may set freely.
_SCALES = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")
_FINETUNED = "rope.scaling.finetuned"  # in all but Granite, only a remark
FREE_KEYS = {
    "llama": (_FINETUNED, "attention.sliding_window"),
    "qwen2": (_FINETUNED,),
    "qwen3": (_FINETUNED,),
    "qwen3moe": (_FINETUNED, "expert_weights_norm"),
    "granite": _SCALES,
    "granitemoe": _SCALES,
    "deci": (_FINETUNED,),
}
# These change no logits, or size tensors that are checked or refused in their own right.
HARMLESS_PREFIXES = (
    "vocab_size",
    "tensor_data_layout",
    "pooling_type",
    "attention.layer_norm_epsilon",
    "expert_shared_feed_forward_length",
    "ssm.",
)
DIVISORS = "rope_freqs.weight"


def _in_layer(*names: str, kind: str = "weight") -> tuple[str, ...]:
    return tuple(f"blk.{{layer}}.{name}.{kind}" for name in names)


NAMES: Names = {
    "embedding": ("token_embd.weight",),
    "attention_norm": _in_layer("attn_norm"),
    "attention_linear": _in_layer("attn_output"),
    "query": _in_layer("attn_q"),
    "key": _in_layer("attn_k"),
    "value": _in_layer("attn_v"),
    "query_bias": _in_layer("attn_q", kind="bias"),
    "key_bias": _in_layer("attn_k", kind="bias"),
    "value_bias": _in_layer("attn_v", kind="bias"),
    "query_norm": _in_layer("attn_q_norm"),
    "key_norm": _in_layer("attn_k_norm"),
    "attention_output": _in_layer("attn_output"),
    "ffn_norm": _in_layer("ffn_norm"),
    "gate": _in_layer("ffn_gate"),
    "up": _in_layer("ffn_up"),
    "down": _in_layer("ffn_down"),
    "router": _in_layer("ffn_gate_inp"),
    "expert_gate": _in_layer("ffn_gate_exps", "ffn_gate_up_exps", "ffn_gate.{expert}"),
    "expert_up": _in_layer("ffn_up_exps", "ffn_gate_up_exps", "ffn_up.{expert}"),
    "expert_down": _in_layer("ffn_down_exps", "ffn_down.{expert}"),
    "final_norm": ("output_norm.weight",),
    "output": ("output.weight",),
}


def open_gguf(path: Path, text: Text | None, rope_theta: float | None) -> Source:
    metadata, stored = read_gguf(gguf_parts(path))
    with about(path, "GGUF model"):
        spec = _spec(metadata, stored, rope_theta)
        tensors = find_tensors(spec, NAMES, stored, harmless=(DIVISORS,))
        if not spec.family.startswith("qwen"):
            tensors = interleave_heads(spec, tensors)
        return Source(path, spec, tensors, gguf_text(metadata, text), is_converted=True)


def _spec(metadata: Metadata, stored: dict[str, Stored], rope_theta: float | None) -> ModelSpec:
    if metadata.get("general.type") == "adapter":
        raise UserError("it is a LoRA adapter; merge it into its model with llama-export-lora")
    name = str(metadata.get("general.architecture"))
    if name not in FAMILIES:
        raise UserError(f"architecture {name!r:.60} is not supported; use {', '.join(FAMILIES)}")
    if rotated := keys_under(metadata, "prism."):
        raise UserError(f"prism.{min(rotated):.60} is not supported: the weights are transformed")
    keys = keys_under(metadata, f"{name}.")
    if name == "deci" and not (rope_theta or "rope.freq_base" in keys):
        raise UserError(
            "this early Nemotron file lacks its rope base, and a guess would ruin long prompts; "
            "give --rope-theta (500000 for Llama-3.1-Nemotron-51B)"
        )
    _check_keys(name, keys)
    if "token_embd.weight" not in stored:
        raise UserError("there is no tensor token_embd.weight")

    config = _config(name, keys)
    config["vocab_size"] = stored["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in stored
    spec = spec_from_converted(config, rope_theta)
    for key in HEAD_SIZE_KEYS:
        if keys.get(key, spec.head_dim) != spec.head_dim:
            raise UserError(f"{name}.{key}={keys[key]!r:.40} differs from the head size")
    return _divide_frequencies(spec, stored[DIVISORS]) if DIVISORS in stored else spec


def _check_keys(name: str, keys: Metadata) -> None:
    """A key that we would pass over may mean arithmetic that we would skip."""
    read = {*CONFIG_KEYS.values(), *ROPE_KEYS.values(), *HEAD_SIZE_KEYS}
    read |= {YARN_ATTN_FACTOR, "rope.scale_linear"}
    for key, value in keys.items():
        if key in FREE_KEYS[name] or key.startswith(HARMLESS_PREFIXES):
            continue
        if not (value in NEUTRAL[key] if key in NEUTRAL else key in read):
            raise UserError(f"{name}.{key:.60}={value!r:.40} is not supported")


def _config(name: str, keys: Metadata) -> dict[str, Any]:
    # A key that GGUF leaves out means no such feature, not transformers' default.
    config: dict[str, Any] = dict.fromkeys(
        ("head_dim", "num_key_value_heads", "attention_multiplier")
    )
    config |= {"model_type": FAMILIES[name], "norm_topk_prob": True}
    config |= {ours: keys[theirs] for ours, theirs in CONFIG_KEYS.items() if theirs in keys}
    config["sliding_window"] = keys.get("attention.sliding_window") or None
    config.setdefault("rope_theta", 10000.0)
    if name == "llama" and not config["sliding_window"]:
        config["model_type"] = "llama"
    if name == "llama" and keys.get("expert_count"):
        config["model_type"] = "mixtral"
    if name == "deci":
        config |= _blocks(config)

    rope = {ours: keys[theirs] for ours, theirs in ROPE_KEYS.items() if theirs in keys}
    rope.setdefault("factor", keys.get("rope.scale_linear"))  # the older key
    kind = rope.setdefault("rope_type", "linear")
    if kind != "none" and not (kind == "linear" and rope["factor"] in (None, 0, 1)):
        config["rope_scaling"] = rope
    if kind == "yarn" and YARN_ATTN_FACTOR in keys:
        _check_attn_factor(msgspec.convert(keys[YARN_ATTN_FACTOR], float), rope)
    return config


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


def _blocks(config: dict[str, Any]) -> dict[str, Any]:
    """DeciLM's per-layer arrays as `block_configs`."""
    layers = msgspec.convert(config.get("num_hidden_layers"), Count)
    fields = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
    given = [msgspec.convert(config.get(field), int | list[int]) for field in fields]
    heads, kv_heads, widths = ([each] * layers if isinstance(each, int) else each for each in given)
    most, blocks = max(heads, default=0), []
    for count, kv_count, width in zip(heads, kv_heads, widths, strict=True):
        if kv_count and (count != most or count % kv_count):
            raise UserError(f"a layer of {count} heads and {kv_count} KV heads is not supported")
        attention = {"no_op": not count, "replace_with_linear": not kv_count}
        group = {"n_heads_in_group": count // kv_count} if kv_count else {}
        blocks.append(
            {"attention": attention | group, "ffn": {"no_op": not width, "width": width or None}}
        )
    return dict.fromkeys(fields) | {"num_attention_heads": most, "block_configs": blocks}


def _divide_frequencies(spec: ModelSpec, stored: Stored) -> ModelSpec:
    """Llama 3's rope scaling has no keys, only a divisor for each frequency."""
    if stored.shape != (len(spec.frequencies),):
        raise UserError(f"{DIVISORS} is {stored.shape}, for {len(spec.frequencies)} frequencies")
    divisors = stored.read(range(len(spec.frequencies)))
    if not (divisors > 0).all():
        raise UserError(f"{DIVISORS} is not positive")
    frequencies = np.array(spec.frequencies) / divisors
    return msgspec.structs.replace(spec, frequencies=tuple(frequencies.tolist()))
