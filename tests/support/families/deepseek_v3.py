import numpy as np

from support import quantized, tiny
from support.cases import SMALL, Case, Change, matrices, with_mtp

PLAIN = {key: value for key, value in SMALL.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "intermediate_size": 32,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
YARN = tiny.YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
V3 = PLAIN | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
V3 |= {"n_group": 3, "topk_group": 2, "scoring_func": "sigmoid", "rope_scaling": YARN}
FLASH = PLAIN | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"]}
FLASH |= {"scoring_func": "sigmoid", "num_nextn_predict_layers": 1, "partial_rotary_factor": 1.0}
FLASH |= {"num_attention_heads": 3, "num_key_value_heads": 3}
# The published sizes of a head.
WIDE = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
WIDE |= {"num_attention_heads": 10, "num_key_value_heads": 10, "q_lora_rank": 96}
KIMI = V3 | {"dtype": "bfloat16", "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32}
KIMI |= {"q_lora_rank": None, "rope_interleave": False, "kv_lora_rank": 64}
KIMI |= {"rope_scaling": YARN | {"mscale": 0.7}}

CASES = {
    "deepseek-v3": Case(
        V3,
        has_gguf=True,
        without={
            "YaRN's mscale": Change(config={"rope_scaling": tiny.YARN}),
            "interleaved rope": Change(config={"rope_interleave": False}),
            "the queries' norm": Change(weights={r"q_a_layernorm": np.ones_like}),
            "the latent's norm": Change(weights={r"kv_a_layernorm": np.ones_like}),
        },
    ),
    "deepseek-v3-fp8": Case(V3 | WIDE, quantization=matrices(r"_proj", quantized.fp8_blocks())),
    "glm-4.7-flash": Case(FLASH, publish=with_mtp, has_gguf=True),
    "kimi-k2": Case(KIMI),
}
