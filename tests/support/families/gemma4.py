import numpy as np

from support.cases import Case, Change, times
from support.families.gemma3 import TEXT

SLIDING, FULL = "sliding_attention", "full_attention"
ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e4},
}
CONFIG = {key: value for key, value in TEXT.items() if key != "rope_theta"}
CONFIG |= {"model_type": "gemma4_text", "rope_parameters": ROPES, "layer_types": [SLIDING, FULL]}
CONFIG |= {"final_logit_softcapping": 3.0, "num_kv_shared_layers": 0, "intermediate_size": 64}
# The layers without a window, as the published configs describe them.
K_EQ_V = {"attention_k_eq_v": True, "global_head_dim": 48, "num_global_key_value_heads": 1}
MIXTURE = CONFIG | K_EQ_V | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
MIXTURE |= {
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "intermediate_size": 32,
}
E_SIZE = CONFIG | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 259}
E_SIZE |= {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}
E_SIZE |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "intermediate_size": 32}
E_SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
E_SIZE |= {"per_layer_config": {"02": {"head_dim": 32}, "04": {"head_dim": 32}}}
# Scores have no scale, so real models have small weights in these norms.
WEIGHTS = {r"q_norm": times(1 / 8)}


def wrapped(text, model_type="gemma4", architecture="Gemma4ForConditionalGeneration"):
    text = text | {"model_type": f"{model_type}_text", "use_bidirectional_attention": "vision"}
    return {"model_type": model_type, "architectures": [architecture], "text_config": text}


def as_ones(*patterns):
    return {each: Change(weights={each: np.ones_like}) for each in patterns}


def with_unused_keys(stored):
    """The published E sizes have keys and values in layers that never use them."""
    unused = {k: v for k, v in stored.items() if ".1.self_attn.k_" in k or ".1.self_attn.v_" in k}
    return stored | {name.replace(".1.", ".3."): values for name, values in unused.items()}


CASES = {
    "gemma4-moe": Case(
        wrapped(MIXTURE),
        WEIGHTS,
        has_gguf=True,
        without={
            "proportional rope": Change({"rope_parameters": ROPES | {FULL: {"rope_theta": 1e4}}}),
            **as_ones("layer_scalar", "router.scale", "per_expert_scale"),
            **as_ones("pre_feedforward_layernorm.w", "pre_feedforward_layernorm_2"),
            **as_ones("post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
        },
    ),
    "gemma4-e": Case(
        wrapped(E_SIZE),
        WEIGHTS,
        has_gguf=True,
        can_calibrate=False,
        publish=with_unused_keys,
        without={
            "the table by layer": Change(weights={"embed_tokens_per_layer": np.zeros_like}),
            **as_ones("per_layer_projection_norm", "post_per_layer_input_norm"),
        },
    ),
    # Only the value norm hides the size of these values. The rest passes f16's range.
    "gemma4-unified": Case(
        wrapped(CONFIG | K_EQ_V, "gemma4_unified", "Gemma4UnifiedForConditionalGeneration")
        | {"dtype": "bfloat16"},
        WEIGHTS
        | {r"language.*(v|o|up)_proj": times(2**10), r"language.*layernorm": times(2**8)}
        | {r"language.*post_\w+_layernorm": times(2**10)},
    ),
}
