"""A Qwen3-shaped GGUF of random Q4_0 weights, with no tokenizer: enough for llama-bench."""

import json
from pathlib import Path

import gguf
import numpy as np

BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])


def write(folder: Path, out: Path) -> None:
    config, rng = json.loads((folder / "config.json").read_text()), np.random.default_rng(0)
    hidden, inner, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "qwen3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    queries, keys, vocabulary = heads * width, kv_heads * width, config["vocab_size"]
    layer = {
        "attn_norm": (hidden,),
        "ffn_norm": (hidden,),
        "attn_q_norm": (width,),
        "attn_k_norm": (width,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_down": (hidden, inner),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner, hidden),
    }
    shapes = dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)) | {
        "output_norm": (hidden,)
    }
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{n}.{name}": shape for name, shape in layer.items()}
    matrices = {}
    for shape in {shape for shape in shapes.values() if len(shape) == 2}:
        blocks = np.empty((shape[0], shape[1] // 32), BLOCK)
        blocks["scale"] = rng.choice([-0.2, 0.2], blocks.shape) * shape[1] ** -0.5
        blocks["codes"] = rng.integers(256, size=blocks["codes"].shape, dtype=np.uint8)
        matrices[shape] = blocks.view(np.uint8)
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType.Q4_0 if shape in matrices else None
        data = matrices[shape] if kind else np.ones(shape, np.float32)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
