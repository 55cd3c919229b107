import numpy as np

from support.cases import SMALL, Case, Change, times

# The converter cuts the embedding down to the tokenizer's ids.
TEXT = SMALL | {"vocab_size": 259, "sliding_window": 24, "tie_word_embeddings": True}
CONFIG = TEXT | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
CONFIG |= {"query_pre_attn_scalar": 32, "rope_theta": 1e5, "rope_local_base_freq": 100.0}
CONFIG |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
VISION = {"model_type": "siglip_vision_model", "hidden_size": 16, "intermediate_size": 16}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "patch_size": 14}
NORMS = "input_layer", "post_attention_layer", "pre_feedforward_layer", "post_feedforward_layer"
NORMS += "q_", "k_"

CASES = {
    # Six layers, since GGUF does not record another pattern.
    "gemma3": Case(
        CONFIG
        | {"num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"intermediate_size": 32, "final_logit_softcapping": 3.0},
        has_gguf=True,
        without={
            "the cap": Change({"final_logit_softcapping": None}),
            "the window": Change({"sliding_window": 512}),
            "the local base": Change({"rope_local_base_freq": 1e5}),
            "the global scaling": Change({"rope_scaling": None}),
            "GELU": Change({"hidden_activation": "silu"}),
            **{f"{each}norm": Change(weights={f"{each}norm": np.zeros_like}) for each in NORMS},
        },
    ),
    # Each sum that crosses ranks, and the residual stream, go far beyond f16's range.
    "gemma3-huge": Case(
        {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": CONFIG | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 50},
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "dtype": "bfloat16",
        },
        weights={
            r"language.*(v|o|up)_proj": times(2**10),
            r"language.*input_layernorm": times(2**9),
            r"pre_feedforward_layernorm": times(2**4),
            r"language.*post_\w+_layernorm": times(2**19),
        },
        without={"the queries' scale": Change({"query_pre_attn_scalar": 32})},
    ),
}
