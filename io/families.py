"""Model families: what each one makes of a config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from spmd.errors import UserError
from spmd.io.config import SUPPORTED_OPTIONS, BlockHalf, Config
from spmd.io.rope import RopeScaling, make_rope
from spmd.io.spec import Attention, FeedForward, Layer, Linear, Mixture, ModelSpec, round_up
from spmd.kernels.formats import BLOCK


class Family(NamedTuple):
    """A Llama, but for these."""

    reads: tuple[str, ...] = ()  # which of the OPTIONAL fields its config may set
    defaults: Mapping[str, Any] = {}
    has_biases: bool = False
    has_head_norms: bool = False


WINDOW = ("sliding_window",)
LATE_WINDOW = (*WINDOW, "use_sliding_window", "max_window_layers", "layer_types")
EXPERTS = ("num_local_experts", "num_experts", "num_experts_per_tok")
SPARSE = ("moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers")
MULTIPLIERS = (
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "logits_scaling",
)
OPTIONAL = {*LATE_WINDOW, *EXPERTS, *SPARSE, *MULTIPLIERS, "block_configs"}

_MISTRAL = {"use_sliding_window": True, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = {"sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768}
_GRANITE = {"attention_multiplier": 1.0}
_TOP_K = {"num_local_experts": 8, "norm_topk_prob": True}
FAMILIES = {
    "llama": Family(),
    "mistral": Family((*WINDOW, "layer_types"), _MISTRAL | {"sliding_window": 4096}),
    "ministral": Family((*WINDOW, "layer_types"), _MISTRAL | {"sliding_window": 4096}),
    "mixtral": Family(
        WINDOW + EXPERTS, _MISTRAL | _TOP_K | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
    ),
    "qwen2": Family(LATE_WINDOW, _QWEN, has_biases=True),
    "qwen3": Family(LATE_WINDOW, _QWEN | {"head_dim": 128}, has_head_norms=True),
    "qwen3_moe": Family(
        (*WINDOW, "use_sliding_window", *EXPERTS, *SPARSE),
        _QWEN | {"max_window_layers": 0, "num_local_experts": 128, "num_experts_per_tok": 8},
        has_head_norms=True,
    ),
    "granite": Family(MULTIPLIERS, _GRANITE),
    "granitemoe": Family(MULTIPLIERS + EXPERTS, _GRANITE | _TOP_K),
    "nemotron-nas": Family(("block_configs",)),
}
# GGUF and .m files store a Mistral as a Llama, without its window. The rope base tells the
# generations that had one: Mistral-7B-v0.1 with its offspring, and Ministral-8B.
LOST_WINDOWS = {1e4: 4096, 1e8: 32768}


def spec_from_config(raw: dict[str, Any], rope_theta: float | None = None) -> ModelSpec:
    """`rope_theta` overrides the config's."""
    name = str(raw.get("model_type"))
    if not (family := FAMILIES.get(name)):
        raise UserError(f"architecture {name!r:.60} is not supported; use {', '.join(FAMILIES)}")
    for option, values in SUPPORTED_OPTIONS.items():
        is_implied = option == "attention_bias" and family.has_biases
        if raw.get(option) not in (None, *values) and not is_implied:
            raise UserError(f"{option}={raw[option]!r:.60} is not supported")
    # As in transformers, another family's field means nothing here.
    given = {key: value for key, value in raw.items() if key in family.reads or key not in OPTIONAL}
    config = msgspec.convert({**family.defaults, **given}, Config)

    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    if config.hidden_size % BLOCK:
        raise UserError(f"hidden_size={config.hidden_size} is not a multiple of {BLOCK}")
    if head_dim % 2 or not 0 < head_dim <= 1024:
        raise UserError(f"head_dim={head_dim} is not an even number from 2 to 1024")
    for per_layer in (config.layer_types, config.block_configs):
        if per_layer is not None and len(per_layer) != config.num_hidden_layers:
            raise UserError(f"{len(per_layer)} of {config.num_hidden_layers} layers are described")

    scaling = config.rope_scaling or config.rope_parameters or RopeScaling()
    if original := config.original_max_position_embeddings:
        scaling = msgspec.structs.replace(scaling, original_max_position_embeddings=original)
    theta = rope_theta or scaling.rope_theta or config.rope_theta
    rope = make_rope(head_dim, theta, config.max_position_embeddings, scaling)
    layers = tuple(
        Layer(_attention(config, n), _ffn(config, n)) for n in range(config.num_hidden_layers)
    )
    if "layer_types" not in family.reads and (kinds := raw.get("layer_types")):
        slides = config.use_sliding_window and config.sliding_window
        if kinds != ["sliding_attention" if slides else "full_attention"] * len(layers):
            raise UserError(f"layer_types={kinds!r:.60} is not supported in a {name} model")
    return ModelSpec(
        family=name,
        hidden=config.hidden_size,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        context=rope.context,
        epsilon=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        frequencies=rope.frequencies,
        layers=layers,
        attention_scale=(config.attention_multiplier or head_dim**-0.5) * rope.gain**2,
        embedding_scale=config.embedding_multiplier,
        branch_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
        has_biases=family.has_biases,
        has_head_norms=family.has_head_norms,
    )


def spec_from_converted(raw: dict[str, Any], rope_theta: float | None) -> ModelSpec:
    """As `spec_from_config`, for the header of a format that may have lost a sliding window."""
    spec = spec_from_config(raw, rope_theta)
    window = LOST_WINDOWS.get(rope_theta or raw.get("rope_theta", 1e4), spec.context)
    if spec.family == "llama" and not raw.get("rope_scaling") and window < spec.context:
        return msgspec.structs.replace(spec, safe_context=window)
    return spec


def _attention(config: Config, layer: int) -> Attention | Linear | None:
    half = config.block_configs[layer].attention if config.block_configs else BlockHalf()
    if half.no_op or half.replace_with_linear:
        return None if half.no_op else Linear()
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    if half.n_heads_in_group:
        kv_heads = heads // half.n_heads_in_group
    if kv_heads == 0 or heads % kv_heads:
        raise UserError(f"{kv_heads} KV heads do not divide {heads} heads")
    slides = layer >= config.max_window_layers
    if config.layer_types:
        slides = config.layer_types[layer] == "sliding_attention"
    window = config.sliding_window if slides and config.use_sliding_window else None
    return Attention(heads, kv_heads, window)


def _ffn(config: Config, layer: int) -> FeedForward | Mixture | Linear | None:
    half = config.block_configs[layer].ffn if config.block_configs else BlockHalf()
    if half.no_op or half.replace_with_linear:
        return None if half.no_op else Linear()
    width = half.width or config.intermediate_size
    if half.ffn_mult:
        width = round_up(int(2 * half.ffn_mult * config.hidden_size / 3), 256)
    experts, active = config.num_experts or config.num_local_experts, config.num_experts_per_tok
    is_dense = layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step
    if experts and not is_dense:
        width = config.moe_intermediate_size or width
    if not width:
        raise UserError("there is no intermediate_size")
    if not experts or is_dense:
        return FeedForward(width)
    if active > experts:
        raise UserError(f"{active} of {experts} experts cannot be active")
    return Mixture(width, experts, active, config.norm_topk_prob)
