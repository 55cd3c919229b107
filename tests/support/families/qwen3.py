import numpy as np

from support import quantized
from support.cases import SMALL, Case, Change, matrices

CONFIG = SMALL | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
CASES = {
    "qwen3-fp8": Case(
        CONFIG | {"dtype": "bfloat16"},
        quantization=matrices(r"_proj", quantized.fp8_blocks()),
        has_gguf=True,
        without={"the keys' norm": Change(weights={r"k_norm": np.ones_like})},
    )
}
