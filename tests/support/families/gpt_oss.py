import numpy as np

from support import quantized
from support.cases import SMALL, Case, Change, Quantization, times

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
CONFIG = SMALL | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "intermediate_size": 64,  # as wide as the model, so that no shape gives a transposition away
    "num_attention_heads": 8,
    "head_dim": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 24,
    "rope_scaling": YARN | {"truncate": False},
}
PAST_THE_CLAMP = {r"gate_up_proj$": times(5), r"down_proj$": times(1 / 16)}
BIASES = "router.bias", "gate_up_proj_bias", "down_proj_bias", "o_proj.bias", "v_proj.bias"


def store_experts(rng, name, shape):
    if len(shape) != 3:
        return None
    experts, columns, rows = shape
    parts, values = quantized.mxfp4(is_compressed=False)[1](rng, (experts * rows, columns))
    stored = {
        name + key.removeprefix("weight"): each.reshape(experts, rows, *each.shape[1:])
        for key, each in parts.items()
    }
    return stored, values.reshape(experts, rows, columns).swapaxes(1, 2)


# Its int8 activations are too coarse for the tolerance of the others; see test_gpt_oss.py.
AS_PUBLISHED = Case(
    CONFIG | {"dtype": "bfloat16"},
    quantization=Quantization({"quant_method": "mxfp4"}, store_experts),
)
CASES = {
    "gpt-oss": Case(
        CONFIG | {"dtype": "bfloat16"},
        weights=PAST_THE_CLAMP,
        has_gguf=True,
        without={
            "the sinks": Change(weights={r"sinks": lambda values: values - 100}),
            "the clamp": Change(config={"swiglu_limit": 1e9}),
            "the window": Change(config={"sliding_window": 512}),
            "YaRN's exact band": Change(config={"rope_scaling": YARN}),
            **{name: Change(weights={name: np.zeros_like}) for name in BIASES},
        },
    ),
    "gpt-oss-odd": Case(
        CONFIG
        | {"intermediate_size": 104, "swiglu_limit": 2.0, "attention_bias": False}
        | {"layer_types": ["full_attention", "sliding_attention"], "rope_scaling": None}
    ),
}
