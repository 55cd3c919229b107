"""Seeded tiny checkpoints. This imports nothing of spmd: transformers reads the same folders."""

import json
import zlib

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TOKENS = np.random.RandomState(0).randint(0, 259, 150).tolist()
KEPT = slice(4, None, 5)  # the positions whose logits are golden
LONG_TOKENS = np.random.RandomState(1).randint(0, 259, 2100).tolist()
LONG_KEPT = [*range(99, 2100, 100), 2090]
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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.25,
    "logits_scaling": 0.5,
}
QWEN_MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 18,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}
GRANITE4 = {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 160,
    "mamba_n_heads": 3,
}
QUERY_SCALING = {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0}
VISION = {
    "model_type": "pixtral",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 4096,
}
SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 1, "intermediate_size": 32}
LINEAR, ABSENT = {"replace_with_linear": True}, {"no_op": True}


def deci(*halves):
    blocks = [{"attention": attention, "ffn": ffn} for attention, ffn in halves]
    shape = {"hidden_size": 192, "num_hidden_layers": len(blocks), "intermediate_size": None}
    return {"model_type": "nemotron-nas", "block_configs": blocks, **shape}


CHANGES = {
    "llama": {},
    "llama3": {
        "tie_word_embeddings": True,
        "head_dim": 64,
        "rope_scaling": LLAMA3_ROPE,
        "dtype": "bfloat16",
    },
    "odd-widths": {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 24}
    | {"intermediate_size": 100, "dtype": "float16"},
    "linear-rope": {
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "max_position_embeddings": 64,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 20},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "qwen2-yarn": {"model_type": "qwen2", "rope_scaling": YARN, "max_position_embeddings": 64},
    "qwen2-window": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20}
    | {"max_window_layers": 1, "head_dim": 24},
    "qwen3": {"model_type": "qwen3", "head_dim": 48},
    "qwen3-moe": QWEN_MOE | {"norm_topk_prob": True},
    "qwen3-moe-mixed": QWEN_MOE | {"mlp_only_layers": [1], "moe_intermediate_size": 40},
    "qwen3.5": {"model_type": "qwen3_5_text", **DELTA_NET, "is_wrapped": True, "dtype": "bfloat16"}
    | {"rope_parameters": {"rope_type": "default", **MROPE}},
    "qwen3.5-moe": {"model_type": "qwen3_5_moe_text", **DELTA_NET, **SHARED_EXPERT}
    | {"rope_parameters": YARN | MROPE | {"original_max_position_embeddings": 1024}}
    | {"is_wrapped": True, "has_fused_experts": True, "tie_word_embeddings": True},
    "qwen3-next": {"model_type": "qwen3_next", **DELTA_NET, **SHARED_EXPERT, "head_dim": 48}
    | {"num_hidden_layers": 2, "layer_types": None, "full_attention_interval": 2}
    | {"linear_num_key_heads": 3, "linear_key_head_dim": 24, "linear_value_head_dim": 40},
    "granite": {"model_type": "granite", **MULTIPLIERS},
    "granite-moe": {"model_type": "granitemoe", **MULTIPLIERS, **EXPERTS},
    "gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": None},
    "olmo2": {"model_type": "olmo2", "head_dim": 24},
    "granite4": {"model_type": "granitemoehybrid", **MULTIPLIERS, **GRANITE4},
    "ministral": {"model_type": "ministral", "sliding_window": 20}
    | {"layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {"model_type": "ministral3", "rope_parameters": YARN | QUERY_SCALING}
    | {"max_position_embeddings": 256, "is_wrapped": True, "tie_word_embeddings": True},
    "mistral3": {"model_type": "mistral", "sliding_window": None, "is_wrapped": True},
    "deci": deci(
        ({"n_heads_in_group": 3}, {"ffn_mult": 1.3125}),
        (LINEAR, {"ffn_mult": 2.625}),
        ({"n_heads_in_group": 6}, {"ffn_mult": 1.3125}),
        (ABSENT, {"ffn_mult": 1.3125}),
    ),
    "deci-odd": deci((ABSENT, ABSENT), ({"n_heads_in_group": 1}, ABSENT), (LINEAR, LINEAR)),
}
CONFIGS = {name: BASE | changes for name, changes in CHANGES.items()}
RECURRENT = [name for name, config in CONFIGS.items() if "linear_num_key_heads" in config]


def shapes(config):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    found = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        found["lm_head.weight"] = (vocabulary, hidden)
    for layer in range(config["num_hidden_layers"]):
        found |= {f"model.layers.{layer}.{k}": v for k, v in layer_shapes(config, layer).items()}
    if config.get("mtp_num_hidden_layers"):  # its layer is like layer 1, which has attention
        found |= {f"mtp.layers.0.{k}": v for k, v in layer_shapes(config, 1).items()}
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            found[f"mtp.{norm}.weight"] = (hidden,)
        found["mtp.fc.weight"] = (hidden, 2 * hidden)
    return found


def layer_shapes(config, layer):
    block = config["block_configs"][layer] if "block_configs" in config else {}
    square, found = (config["hidden_size"],) * 2, {}
    first_norm = "post_feedforward" if config["model_type"] == "olmo2" else "input"
    for half, norm, linear, full in (
        (
            block.get("attention", {}),
            f"{first_norm}_layernorm",
            "self_attn.linear_attn",
            delta_net_shapes if is_recurrent(config, layer) else attention_shapes,
        ),
        (block.get("ffn", {}), "post_attention_layernorm", "mlp.linear_mlp", ffn_shapes),
    ):
        if half != ABSENT:
            found[f"{norm}.weight"] = square[:1]
            found |= {f"{linear}.weight": square} if half == LINEAR else full(config, half, layer)
    return found


def is_recurrent(config, layer):
    if "linear_num_key_heads" not in config:
        return False
    if config["layer_types"]:
        return config["layer_types"][layer] == "linear_attention"
    return (layer + 1) % config["full_attention_interval"] != 0


def delta_net_shapes(config, half, layer):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    rows = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    found = {f"in_proj_{name}.weight": (count, hidden) for name, count in rows.items()} | {
        "conv1d.weight": (2 * keys + values, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (hidden, values),
    }
    return {f"linear_attn.{name}": shape for name, shape in found.items()}


def attention_shapes(config, half, layer):
    hidden, heads, size = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    kv_heads = heads // half["n_heads_in_group"] if half else config["num_key_value_heads"]
    rows = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
    found = {f"self_attn.{letter}_proj.weight": (count, hidden) for letter, count in rows.items()}
    if "linear_num_key_heads" in config:
        found["self_attn.q_proj.weight"] = (2 * rows["q"], hidden)  # with the gates
    if config["model_type"] == "qwen2":
        found |= {f"self_attn.{letter}_proj.bias": (count,) for letter, count in rows.items()}
    if config["model_type"].startswith("qwen3"):
        found |= {f"self_attn.{letter}_norm.weight": (size,) for letter in "qk"}
    if config["model_type"] == "olmo2":
        found |= {f"self_attn.{letter}_norm.weight": (rows[letter],) for letter in "qk"}
    return found | {"self_attn.o_proj.weight": (hidden, rows["q"])}


def ffn_shapes(config, half, layer):
    hidden, family = config["hidden_size"], config["model_type"]
    inner = deci_width(config, half) if half else config["intermediate_size"]
    experts = config.get("num_experts") or config.get("num_local_experts")

    def gated(prefixes, width, names=("gate_proj", "up_proj", "down_proj")):
        sizes = dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True))
        return {f"{prefix}.{name}.weight": sizes[name] for prefix in prefixes for name in names}

    if family == "granitemoehybrid":
        return {
            "shared_mlp.input_linear.weight": (2 * inner, hidden),
            "shared_mlp.output_linear.weight": (hidden, inner),
        }
    if not experts or layer in config.get("mlp_only_layers", ()):
        return gated(["mlp"], inner)
    if family == "granitemoe":
        return {
            "block_sparse_moe.router.layer.weight": (experts, hidden),
            "block_sparse_moe.input_linear.weight": (experts, 2 * inner, hidden),
            "block_sparse_moe.output_linear.weight": (experts, hidden, inner),
        }
    module = "block_sparse_moe" if family == "mixtral" else "mlp"
    each = [f"{module}.experts.{n}" for n in range(experts)]
    router = {f"{module}.gate.weight": (experts, hidden)}
    if family == "mixtral":
        return router | gated(each, inner, ("w1", "w3", "w2"))
    inner, shared = config["moe_intermediate_size"], {}
    if width := config.get("shared_expert_intermediate_size"):
        shared = gated(["mlp.shared_expert"], width) | {
            "mlp.shared_expert_gate.weight": (1, hidden)
        }
    fused = {
        "mlp.experts.gate_up_proj": (experts, 2 * inner, hidden),
        "mlp.experts.down_proj": (experts, hidden, inner),
    }
    return router | (fused if config.get("has_fused_experts") else gated(each, inner)) | shared


def deci_width(config, half):
    return -(-int(2 * half["ffn_mult"] * config["hidden_size"] / 3) // 256) * 256


def weights(config):
    """Sized so that attention is sharp and logits are about 1. Exact in both f16 and bf16."""

    def draw(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        values = 1 + noise / 4 if "norm" in name else noise * shape[-1] ** -0.5
        if "norm" in name and "linear_num_key_heads" in config and "linear_attn" not in name:
            values -= 1  # these norms add 1
        if name.endswith("A_log"):  # heads that remember for one position, up to a thousand
            values += np.linspace(0, -7, len(values))[np.argsort(noise)]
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


def wrap(config, tensors):
    """As Mistral 3 and Qwen3.5 store a text model, beside a little of its vision tower."""
    outer = {name: config[name] for name in ("dtype", "tie_word_embeddings", "eos_token_id")}
    if config["model_type"].startswith("qwen"):
        outer["model_type"] = config["model_type"].removesuffix("_text")
        outer |= {"text_config": config, "vision_config": QWEN_VISION}
        renamed = {k.replace("model.", "model.language_model.", 1): v for k, v in tensors.items()}
        return outer, renamed | {"model.visual.merger.norm.weight": np.ones(32, np.float32)}
    outer |= {"model_type": "mistral3", "text_config": config, "vision_config": VISION}
    renamed = {f"language_model.{name}": values for name, values in tensors.items()}
    return outer, renamed | {"vision_tower.ln_pre.weight": np.ones(32, np.float32)}


def write_checkpoint(folder, config=BASE, tensors=None):
    """bf16 checkpoints are sharded, as large ones are."""
    folder.mkdir(parents=True)
    tensors = weights(config) if tensors is None else tensors
    if config.get("is_wrapped"):
        config, tensors = wrap(config, tensors)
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
