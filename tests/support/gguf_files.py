"""Tiny models as GGUF files, through the gguf package's writer. Imports nothing of spmd."""

import itertools
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from support import tiny

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "nemotron-nas": "deci",
    "granitemoehybrid": "granite",
    "ministral3": "mistral3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
}
STACKED = {"w1": "gate", "w3": "up", "w2": "down"}
MTP_NAMES = {
    "layers.0.": "",
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}


def adjacent_pairs(weights, head_dim):
    """Queries or keys as llama.cpp and distributed-llama store them."""
    return (
        weights.reshape(-1, 2, head_dim // 2, *weights.shape[1:])
        .swapaxes(1, 2)
        .reshape(weights.shape)
    )


def delta_net_tensors(config, weights):
    """One layer's, from those under `linear_attn.`. A config's `is_merged` picks the layout."""
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_rows = keys * config["linear_key_head_dim"]

    def tiled(rows, start=0):
        if config["model_type"] == "qwen3_next":
            return rows
        each = np.split(rows[start:], heads)
        order = sorted(range(heads), key=lambda head: head % (heads // keys))
        return np.concatenate([rows[:start], *(each[head] for head in order)])

    found = {
        "ssm_conv1d.weight": tiled(weights["conv1d.weight"][:, 0], 2 * key_rows),
        "ssm_a": tiled(-np.exp(weights["A_log"])),
        "ssm_dt.bias": tiled(weights["dt_bias"]),
        "ssm_norm.weight": weights["norm.weight"],
        "ssm_out.weight": tiled(weights["out_proj.weight"].T).T,
    }
    if config["model_type"] == "qwen3_next":
        fused = weights["in_proj_qkvz.weight"]
        by_head, size = fused.reshape(keys, -1, fused.shape[1]), key_rows // keys
        parts = np.split(by_head, [size, 2 * size, by_head.shape[1] // 2 + size], axis=1)
        *qkv, z = (each.reshape(-1, fused.shape[1]) for each in parts)
        apart = {"attn_qkv": np.concatenate(qkv), "attn_gate": z}
        merged = {"ssm_in": fused}
        found["ssm_ba.weight"] = weights["in_proj_ba.weight"]
    else:
        qkv = tiled(weights["in_proj_qkv.weight"], 2 * key_rows)
        z, b, a = (tiled(weights[f"in_proj_{letter}.weight"]) for letter in "zba")
        apart = {"attn_qkv": qkv, "attn_gate": z, "ssm_beta": b, "ssm_alpha": a}
        merged = {"attn_qkv_gate": np.vstack([qkv, z]), "ssm_beta_alpha": np.vstack([b, a])}
    projections = merged if config.get("is_merged") else apart
    return found | {f"{name}.weight": values for name, values in projections.items()}


def as_last_layer(config, name):
    """Renames a multi-token head's tensor as one of the layer after the last."""
    for ours, theirs in MTP_NAMES.items():
        name = name.replace(f"mtp.{ours}", f"model.layers.{config['num_hidden_layers']}.{theirs}")
    return name


def gguf_tensors(config):
    arch = ARCHITECTURES.get(config["model_type"], config["model_type"])
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[arch]
    names, found = gguf.get_tensor_name_map(known, config["num_hidden_layers"] + 1), {}
    weights = {as_last_layer(config, k): v.astype("f4") for k, v in tiny.weights(config).items()}
    for layer in range(config["num_hidden_layers"]):
        if tiny.is_recurrent(config, layer):
            module = f"model.layers.{layer}.linear_attn."
            own = {k.removeprefix(module): weights.pop(k) for k in list(weights) if module in k}
            found |= {f"blk.{layer}.{k}": v for k, v in delta_net_tensors(config, own).items()}
    for name, values in weights.items():
        block = "blk." + name.split(".")[min(2, name.count("."))]
        if "norm" in name and "linear_num_key_heads" in config:
            values = values + 1
        if re.search(r"[qk]_proj", name) and not arch.startswith(("qwen", "olmo2")):
            values = adjacent_pairs(values, config["head_dim"])
        if expert := re.search(r"experts\.\d+\.([a-z0-9]+)", name):
            name = f"{block}.ffn_{STACKED.get(expert[1], expert[1])}_exps.weight"
            found[name] = np.concatenate([found.get(name, values[None][:0]), values[None]])
        elif "nextn" in name:
            found[name.replace("model.layers", "blk")] = values
        elif "shared_mlp.input" in name:
            found[f"{block}.ffn_gate.weight"], found[f"{block}.ffn_up.weight"] = np.split(values, 2)
        elif "shared_mlp.output" in name:
            found[f"{block}.ffn_down.weight"] = values
        elif "experts.down_proj" in name:
            found[f"{block}.ffn_down_exps.weight"] = values
        elif "input_linear" in name or "experts.gate_up_proj" in name:
            found[f"{block}.ffn_gate_exps.weight"], found[f"{block}.ffn_up_exps.weight"] = np.split(
                values, 2, 1
            )
        elif "linear_attn" in name:
            found[f"{block}.attn_output.weight"] = values
        else:
            found[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    if config.get("rope_scaling") == tiny.LLAMA3_ROPE:
        turns = (
            64
            * config["rope_theta"] ** -np.linspace(0, 1, config["head_dim"] // 2, False)
            / (2 * np.pi)
        )
        kept = ((turns - 1) / 3).clip(0, 1)
        found["rope_freqs.weight"] = (1 / (kept + (1 - kept) / 8)).astype(np.float32)
    return arch, found


def gguf_keys(config):
    layers = range(config["num_hidden_layers"])
    keys = {
        "embedding_length": config["hidden_size"],
        "block_count": len(layers) + config.get("mtp_num_hidden_layers", 0),
        "nextn_predict_layers": config.get("mtp_num_hidden_layers"),
        "context_length": config["max_position_embeddings"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "attention.scale": config.get("attention_multiplier"),
        "rope.freq_base": config["rope_theta"],
        "expert_count": config.get("num_local_experts") or config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "embedding_scale": config.get("embedding_multiplier"),
        "residual_scale": config.get("residual_multiplier"),
        "logit_scale": config.get("logits_scaling"),
    }
    rope = config.get("rope_scaling") or config.get("rope_parameters") or tiny.LLAMA3_ROPE
    if rope["rope_type"] not in ("llama3", "default"):
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
        keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if config["model_type"] == "granitemoehybrid":
        keys["attention.head_count_kv"] = [config["num_key_value_heads"]] * len(layers)
    if heads := config.get("linear_num_value_heads"):
        keys |= {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * config["linear_value_head_dim"],
            "full_attention_interval": config.get("full_attention_interval", 4),
            "rope.dimension_count": config["head_dim"] // 4,
            "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        }
        if config["layer_types"]:
            keys["attention.recurrent_layers"] = [tiny.is_recurrent(config, n) for n in layers]
            keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if blocks := config.get("block_configs"):
        heads, halves = config["num_attention_heads"], [block["attention"] for block in blocks]
        keys["attention.head_count"] = [0 if half.get("no_op") else heads for half in halves]
        keys["attention.head_count_kv"] = [
            heads // half.get("n_heads_in_group", 99) for half in halves
        ]
        keys["feed_forward_length"] = [tiny.deci_width(config, block["ffn"]) for block in blocks]
    return keys


def text_keys(size):
    """The byte tokenizer, with one merge because llama.cpp wants some."""
    vocabulary = tiny.byte_tokenizer().get_vocab()
    pieces = [*sorted(vocabulary, key=vocabulary.get), "~~"]
    kinds = [1] * 256 + [3] * 3 + [1] + [5] * (size - len(pieces))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": pieces + [f"[PAD{id}]" for id in range(len(pieces), size)],
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["~ ~"],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def random_blocks(kind, shape, seed):
    """Any bytes are a valid block, once its f16 factors are small and finite."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(
        0, 256, (np.prod(shape) // values, size), np.uint8
    )
    two = kind in (Kind.Q4_1, Kind.Q5_1, Kind.Q4_K, Kind.Q5_K)
    last = kind in (Kind.Q3_K, Kind.Q6_K, Kind.TQ1_0, Kind.TQ2_0)
    if kind == Kind.MXFP4:
        blocks[:, 0] %= 120
    elif kind == Kind.IQ1_M:  # the top nibble of each of the last four words is part of one f16
        blocks[:, -1] &= 0x8F
    elif kind != Kind.NVFP4:
        for high_byte in [-3, -1] if kind == Kind.Q2_K else [-1] if last else [1, 3][: 1 + two]:
            blocks[:, high_byte] &= 0x87
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, config=tiny.BASE, kind=Kind.F16, changes=None, parts=1, more=None):
    """Matrices of a quantised kind are random. A change of None removes a key.

    With a list of kinds, the matrices take them in turn.
    """
    kinds = itertools.cycle(kind if isinstance(kind, list) else [kind])
    arch, tensors = gguf_tensors(config)
    tensors |= more or {}
    keys = {f"{arch}.{key}": value for key, value in gguf_keys(config).items()}
    keys |= text_keys(config["vocab_size"]) | (changes or {})
    limit = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", arch), split_max_tensors=limit)
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    adders |= {bool: writer.add_bool, list: writer.add_array}
    for key, value in keys.items():
        if value is not None:
            adders[type(value)](key, value)
    for seed, (name, values) in enumerate(tensors.items()):
        if values.ndim == 1 or "gate_inp" in name or "conv1d" in name:
            writer.add_tensor(name, values)
        elif (kind := next(kinds)) in (Kind.F32, Kind.F16, Kind.BF16):
            writer.add_tensor(
                name, gguf.quants.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind
            )
        else:
            writer.add_tensor(name, random_blocks(kind, values.shape, seed), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
