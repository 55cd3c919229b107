"""Model families: how a Hugging Face config and its tensor names map onto a ModelSpec."""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from spmd.io.errors import UserError
from spmd.io.rope import Positive, RopeScaling, frequencies
from spmd.io.spec import Attention, FeedForward, Layer, ModelSpec
from spmd.kernels.formats import BLOCK

Count = Annotated[int, Meta(ge=1, le=1024)]
Width = Annotated[int, Meta(ge=1, le=1 << 21)]


class Family(NamedTuple):
    tensors: dict[str, str]  # by role; {} stands for the layer


LLAMA_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "attention_output": "model.layers.{}.self_attn.o_proj.weight",
    "ffn_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
    "final_norm": "model.norm.weight",
    "output": "lm_head.weight",
}
FAMILIES = {"llama": Family(LLAMA_TENSORS)}

# Options that change the arithmetic, and the values that we implement.
SUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "quantization_config": (),
}


class Config(Struct):
    hidden_size: Width
    intermediate_size: Width
    vocab_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Annotated[int, Meta(ge=1, le=1 << 30)] = 2048
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None
    tie_word_embeddings: bool = False


def spec_from_config(raw: dict[str, Any]) -> ModelSpec:
    family = str(raw.get("model_type"))
    if family not in FAMILIES:
        raise UserError(f"architecture {family!r} is not supported; use {', '.join(FAMILIES)}")
    for option, values in SUPPORTED_OPTIONS.items():
        if raw.get(option) not in (None, *values):
            raise UserError(f"{option}={raw[option]!r:.60} is not supported")

    config = msgspec.convert(raw, Config)
    heads = config.num_attention_heads
    attention = Attention(heads, config.num_key_value_heads or heads)
    head_dim = config.head_dim or config.hidden_size // heads
    if config.hidden_size % BLOCK:
        raise UserError(f"hidden_size={config.hidden_size} is not a multiple of {BLOCK}")
    if head_dim % 2 or not head_dim:
        raise UserError(f"head_dim={head_dim} is not a positive even number")
    if heads % attention.kv_heads:
        raise UserError(f"{attention.kv_heads} KV heads do not divide {heads} heads")

    scaling = config.rope_scaling or config.rope_parameters or RopeScaling()
    return ModelSpec(
        family=family,
        hidden=config.hidden_size,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        frequencies=frequencies(head_dim, scaling.rope_theta or config.rope_theta, scaling),
        layers=(Layer(attention, FeedForward(config.intermediate_size)),)
        * config.num_hidden_layers,
    )
