import ml_dtypes
import numpy as np

from support import quantized, tiny
from support.cases import SMALL, Case, Change, matrices, with_mtp

CONFIG = SMALL | {
    "model_type": "glm4_moe",
    "architectures": ["Glm4MoeForCausalLM"],
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 3,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
AIR = {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
AIR |= {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64, "n_shared_experts": 2}
AIR |= {"n_routed_experts": 20, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
AIR |= {"num_hidden_layers": 3, "rope_scaling": tiny.YARN, "dtype": "bfloat16"}


def fp8_by_row(rng, shape):
    """As GLM's own fp8 checkpoints are. The scales have few bits, so f16 holds the values."""
    codes = rng.normal(0, 64, shape).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.integers(4, 12, (shape[0], 1)).astype("f4") * 2**-12
    return {"weight": codes, "weight_scale": scales}, codes.astype("f4") * scales


FP8 = quantized.compressed("float-quantized", type="float", strategy="channel"), fp8_by_row
CASES = {
    "glm-4.5": Case(
        CONFIG,
        publish=with_mtp,
        has_gguf=True,
        without={
            "the router's bias": Change(weights={r"e_score": np.zeros_like}),
            "the groups": Change(config={"n_group": 1, "topk_group": 1}),
            "the routed scale": Change(config={"routed_scaling_factor": 1.0}),
            "renormalising": Change(config={"norm_topk_prob": False}),
            "the shared expert": Change(weights={r"shared_experts.down": np.zeros_like}),
            "rope on half": Change(config={"partial_rotary_factor": 1.0}),
            "attention's biases": Change(weights={r"proj.bias": np.zeros_like}),
            "the heads' norms": Change(weights={r"[qk]_norm": np.ones_like}),
        },
    ),
    "glm-4.5-air-fp8": Case(CONFIG | AIR, quantization=matrices(r"_proj", FP8)),
}
