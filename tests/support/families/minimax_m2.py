import numpy as np

from support import quantized
from support.cases import SMALL, Case, Change, matrices

CONFIG = SMALL | {
    "model_type": "minimax_m2",
    "architectures": ["MiniMaxM2ForCausalLM"],
    "intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "rotary_dim": 16,
    "scoring_func": "sigmoid",
    "attn_type_list": [1, 1],
    "qk_norm_type": "per_layer",
    "use_mtp": True,
    "num_mtp_modules": 3,
    "dtype": "bfloat16",
}
FP8, MODULE = quantized.fp8_blocks()
CASES = {
    "minimax-m2": Case(
        CONFIG,
        quantization=matrices(r"_proj|\.w\d", (FP8 | {"fmt": "float8_e4m3fn"}, MODULE)),
        has_gguf=True,
        without={
            "the router's bias": Change(weights={r"e_score": np.zeros_like}),
            "rope on half": Change(config={"rotary_dim": 32}),
            "the norms": Change({"use_qk_norm": False}, {r"[qk]_norm": lambda _: None}),
            "the queries' norm": Change(weights={r"q_norm": np.ones_like}),
            "the keys' norm": Change(weights={r"k_norm": np.ones_like}),
        },
    )
}
