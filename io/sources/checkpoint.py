"""A Hugging Face checkpoint folder: config.json, safetensors files and a tokenizer."""

from pathlib import Path

import msgspec
import numpy as np
from gguf import GGMLQuantizationType as Kind
from safetensors import SafetensorError, safe_open

from spmd.errors import UserError, about, reading
from spmd.io.families import spec_from_config
from spmd.io.sources.source import Names, Source, Text, find_tensors
from spmd.io.sources.stored import Stored
from spmd.io.sources.text_files import read_json, read_text, read_text_spec
from spmd.io.spec import ModelSpec

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"


def _in_layer(*names: str) -> tuple[str, ...]:
    return tuple(f"model.layers.{{layer}}.{name}" for name in names)


def _expert(qwen: str, mixtral: str, granite: str, stacked: str) -> tuple[str, ...]:
    return _in_layer(
        f"mlp.experts.{{expert}}.{qwen}_proj.weight",
        f"block_sparse_moe.experts.{{expert}}.{mixtral}.weight",
        f"block_sparse_moe.{granite}_linear.weight",
        f"mlp.experts.{stacked}_proj",
    )


NAMES: Names = {
    "embedding": ("model.embed_tokens.weight",),
    "attention_norm": _in_layer("input_layernorm.weight"),
    "attention_linear": _in_layer("self_attn.linear_attn.weight"),
    "query": _in_layer("self_attn.q_proj.weight"),
    "key": _in_layer("self_attn.k_proj.weight"),
    "value": _in_layer("self_attn.v_proj.weight"),
    "query_bias": _in_layer("self_attn.q_proj.bias"),
    "key_bias": _in_layer("self_attn.k_proj.bias"),
    "value_bias": _in_layer("self_attn.v_proj.bias"),
    "query_norm": _in_layer("self_attn.q_norm.weight"),
    "key_norm": _in_layer("self_attn.k_norm.weight"),
    "attention_output": _in_layer("self_attn.o_proj.weight"),
    "ffn_norm": _in_layer("post_attention_layernorm.weight"),
    "ffn_linear": _in_layer("mlp.linear_mlp.weight"),
    "gate": _in_layer("mlp.gate_proj.weight"),
    "up": _in_layer("mlp.up_proj.weight"),
    "down": _in_layer("mlp.down_proj.weight"),
    "router": _in_layer(
        "mlp.gate.weight", "block_sparse_moe.gate.weight", "block_sparse_moe.router.layer.weight"
    ),
    "expert_gate": _expert("gate", "w1", "input", "gate_up"),
    "expert_up": _expert("up", "w3", "input", "gate_up"),
    "expert_down": _expert("down", "w2", "output", "down"),
    "final_norm": ("model.norm.weight",),
    "output": ("lm_head.weight",),
}


def open_checkpoint(folder: Path, text: Text | None, rope_theta: float | None) -> Source:
    refuse_adapter(folder)
    spec = read_spec(folder, rope_theta)
    stored: dict[str, Stored] = {}
    for name in weight_files(folder):
        stored |= _list_tensors(folder / name)
    if spec.tied and _has_own_output(stored):  # transformers also believes the weights
        spec = msgspec.structs.replace(spec, tied=False)
    with about(folder, "checkpoint"):
        tensors = find_tensors(spec, NAMES, stored, ("rotary_emb.inv_freq", "lm_head.weight"))
    if text:
        text = text.completed_by(read_text_spec(folder, text.tokenizer_json))
    else:
        text = read_text(folder / "tokenizer.json")
    return Source(folder, spec, tensors, text, is_converted=False)


def refuse_adapter(folder: Path) -> None:
    """transformers would apply it, so the weights alone are another model."""
    for name in (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin"):
        if (folder / name).exists():
            raise UserError(
                f"{folder / name} belongs to a LoRA adapter, which is not supported; merge it into "
                "the model with PEFT's merge_and_unload(), or move it away to run the base model"
            )


def read_spec(path: Path, rope_theta: float | None = None) -> ModelSpec:
    """From a folder, or from the config itself."""
    path = path / "config.json" if path.is_dir() else path
    config = read_json(path)
    with about(path, "model config"):
        return spec_from_config(config, rope_theta)


def weight_files(folder: Path) -> list[str]:
    # Saving a model whole leaves an earlier index behind, and transformers passes that over.
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return ["model.safetensors"]
    with reading(folder / INDEX, "index", KeyError, AttributeError, TypeError):
        names = read_json(folder / INDEX)["weight_map"].values()
        return sorted({Path(name).name for name in names})


def _has_own_output(stored: dict[str, Stored]) -> bool:
    """Many tied checkpoints store a second copy. Training an output apart changes every row."""
    embedding, output = (stored.get(NAMES[role][0]) for role in ("embedding", "output"))
    if not embedding or not output or embedding.shape != output.shape or len(output.shape) != 2:
        return False
    rows = range(min(output.shape[0], 256))
    return not np.array_equal(embedding.read(rows), output.read(rows))


def _list_tensors(path: Path) -> dict[str, Stored]:
    """The library checks the header. It would also map the whole file, so we do the reading."""
    with reading(path, "safetensors file", SafetensorError), path.open("rb") as file:
        safe_open(path, "numpy")
        header_bytes = int.from_bytes(file.read(8), "little")
        entries = msgspec.json.decode(file.read(header_bytes))
    entries.pop("__metadata__", None)
    stored = {}
    for name, entry in entries.items():
        if entry["dtype"] not in ("F32", "F16", "BF16"):
            raise UserError(f"{path}: {name} is {entry['dtype']}; use an f32, f16 or bf16 model")
        offset = 8 + header_bytes + entry["data_offsets"][0]
        stored[name] = Stored(path, offset, Kind[entry["dtype"]], tuple(entry["shape"]))
    return stored
