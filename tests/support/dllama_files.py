"""Tiny models as distributed-llama's .m and .t files."""

import struct

import gguf
import numpy as np

from support import tiny
from support.gguf_files import Kind, adjacent_pairs

KINDS = [Kind.F32, Kind.F16, Kind.Q4_0, Kind.Q8_0]


def header(magic, fields):
    return struct.pack(
        f"<{2 + 2 * len(fields)}i", magic, 8 + 8 * len(fields), *sum(fields.items(), ())
    )


def write_m(path, config=tiny.BASE, kind=Kind.F16):
    weights, is_llama = tiny.weights(config), config["model_type"] == "llama"
    experts = config.get("num_experts", 0)
    fields = {
        0: 0,
        1: 0xABCD00 + ["llama", "qwen3", "qwen3_moe"].index(config["model_type"]),
        2: config["hidden_size"],
        3: config["intermediate_size"],
        4: config["num_hidden_layers"],
        5: config["num_attention_heads"],
        6: config["num_key_value_heads"],
        7: experts,
        8: config.get("num_experts_per_tok", 0),
        9: config["vocab_size"],
        10: config["max_position_embeddings"],
        12: int(config["rope_theta"]),
        13: KINDS.index(kind),
        19: config["head_dim"],
        21: config.get("moe_intermediate_size", 0),
    }
    if config.get("rope_scaling"):
        fields |= {14: 8, 15: 1, 16: 4, 17: 64, 18: 2}
    ffns = [f"mlp.experts.{n}" for n in range(experts)] or ["mlp"]
    layer = [
        *(f"self_attn.{letter}_proj" for letter in "qkvo"),
        *["mlp.gate"] * bool(experts),
        *(f"{ffn}.{name}_proj" for ffn in ffns for name in ("gate", "down", "up")),
        *([] if is_llama else ["self_attn.q_norm", "self_attn.k_norm"]),
        *("input_layernorm", "post_attention_layernorm"),
    ]
    names = [f"model.layers.{n}.{name}" for n in range(fields[4]) for name in layer]
    with path.open("wb") as file:
        file.write(header(0x0A00ABCD, fields))
        for name in ["model.embed_tokens", *names, "model.norm", "lm_head"]:
            values = weights.get(f"{name}.weight", weights["model.embed_tokens.weight"]).astype(
                np.float32
            )
            if is_llama and name.endswith(("q_proj", "k_proj")):
                values = adjacent_pairs(values, config["head_dim"])
            its_kind = kind if name.endswith(("_proj", "lm_head")) else Kind.F32
            file.write(gguf.quants.quantize(values, its_kind).tobytes())
    return path


# As in GPT-2's vocabulary: printable bytes first. Then two merged tokens, and the special ones.
BYTE_LEVEL = [
    *(
        bytes([byte])
        for byte in sorted(range(256), key=lambda b: not (32 < b < 127 or 160 < b != 173))
    ),
    *(b"hi", b" hi"),
    *(token.encode() for token in (*tiny.SPECIALS, "<think>")),
]


def write_t(path, tokens=BYTE_LEVEL, bos=258, eos=260, template=tiny.TEMPLATE):
    fields = {0: 1, 1: len(tokens), 2: max(map(len, tokens)), 3: bos, 7: len(template), 9: 1, 10: 1}
    body = b"".join(struct.pack("<fI", -id, len(token)) + token for id, token in enumerate(tokens))
    path.write_bytes(header(0x567124, fields) + template.encode() + struct.pack("<i", eos) + body)
    return path
