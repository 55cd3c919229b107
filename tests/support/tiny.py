"""Seeded tiny checkpoints. This imports nothing of spmd: transformers reads the same folders."""

import json
import zlib

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TOKENS = np.random.RandomState(0).randint(0, 259, 150).tolist()
KEPT = slice(4, None, 5)  # the positions whose logits are golden
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BASE = {
    "model_type": "llama",
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 300,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "eos_token_id": 258,
    "dtype": "float32",
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": BASE,
    "llama3": BASE
    | {"tie_word_embeddings": True, "head_dim": 64, "rope_scaling": LLAMA3_ROPE}
    | {"dtype": "bfloat16"},
    "odd-widths": BASE
    | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 24}
    | {"intermediate_size": 100, "dtype": "float16"},
}


def shapes(config):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    found = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (vocabulary, hidden)
    for layer in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{layer}.{k}": v for k, v in layer_shapes(config, layer).items()}
    return found


def layer_shapes(config, layer):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }


def weights(config):
    """Sized so that attention is sharp and logits are about 1. Exact in both f16 and bf16."""

    def draw(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        values = 1 + noise / 4 if "norm" in name else noise * shape[-1] ** -0.5
        rounded = values.astype(np.float16).astype(ml_dtypes.bfloat16)
        return rounded.astype(config["dtype"])

    return {name: draw(name, shape) for name, shape in shapes(config).items()}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def write_checkpoint(folder, config=BASE, tensors=None):
    """bf16 checkpoints are sharded, as large ones are."""
    folder.mkdir(parents=True)
    tensors = weights(config) if tensors is None else tensors
    if config["dtype"] == "bfloat16":
        files = {
            name: f"model-{n % 2 + 1:05}-of-00002.safetensors" for n, name in enumerate(tensors)
        }
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        files = dict.fromkeys(tensors, "model.safetensors")
    for file in set(files.values()):
        held = {name: value for name, value in tensors.items() if files[name] == file}
        save_file(held, folder / file, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    text = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(text, indent=1))
    return folder
