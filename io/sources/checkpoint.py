"""A Hugging Face checkpoint folder: config.json, safetensors files and a tokenizer."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Kind
from msgspec.structs import replace

from spmd.errors import UserError, about, reading
from spmd.io.sources import fp8
from spmd.io.sources.paths import Locate, SourceFile
from spmd.io.sources.safetensors_header import read_header
from spmd.io.sources.source import Source, TextAssets, drop_absent_mtp, find_tensors
from spmd.io.sources.stored import Stored
from spmd.io.sources.text_files import complete_text, read_json, read_text
from spmd.models.families.registry import family_of_config
from spmd.models.family import Family, SourceHints
from spmd.models.spec import ModelSpec

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
KINDS = {"F32": Kind.F32, "F16": Kind.F16, "BF16": Kind.BF16, fp8.DTYPE: fp8.KIND}


class Config(NamedTuple):
    named: type[Family]  # by `model_type`
    family: Family  # of the text model, if the named one wraps it
    spec: ModelSpec
    quantization: fp8.Fp8Config | None


def open_checkpoint(
    folder: Path, text: TextAssets | None, rope_theta: float | None, locate: Locate = Path
) -> Source:
    refuse_adapter(folder)
    named, family, spec, quantization = _read_config(folder, rope_theta)
    names = family.in_rope_order(family.checkpoint_names())
    stored: dict[str, Stored] = {}
    for file in _weight_files(folder, named):
        stored |= _list_tensors(locate(folder / file), named)
    with about(folder, "checkpoint"):
        stored = fp8.with_scales(stored, quantization)
    stored = {ours: each for name, each in stored.items() if (ours := family.mtp_name(name))}
    spec = drop_absent_mtp(spec, names, stored)
    if spec.lm_head.tied:
        embedding, output = (names[r][0].pattern for r in ("embedding", "output"))
        if _differ(stored.get(embedding), stored.get(output)):  # transformers believes the weights
            spec = replace(spec, lm_head=replace(spec.lm_head, tied=False))
        else:
            stored.pop(output, None)
    with about(folder, "checkpoint"):
        tensors = find_tensors(spec, names, stored)
    text = complete_text(text, folder) if text else read_text(folder / "tokenizer.json")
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
    """`path` is a checkpoint's folder, or the config itself."""
    return _read_config(path, rope_theta).spec


def _read_config(path: Path, rope_theta: float | None) -> Config:
    path = path / "config.json" if path.is_dir() else path
    raw = read_json(path)
    with about(path, "model config"):
        named = family_of_config(raw.get("model_type"))
        family = named.from_config(raw, SourceHints(rope_theta))
        text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else {}
        quantization = fp8.read_quantization((text | raw).get("quantization_config"))
        return Config(named, family, family.spec(), quantization)


def _weight_files(folder: Path, family: type[Family]) -> list[str]:
    # Saving a model whole leaves an earlier index behind, and transformers passes that over.
    if (folder / "model.safetensors").exists() or not (folder / INDEX).exists():
        return ["model.safetensors"]
    with reading(folder / INDEX, "index", KeyError, AttributeError, TypeError):
        files = read_json(folder / INDEX)["weight_map"].items()
        return sorted({Path(file).name for name, file in files if family.checkpoint_name(name)})


def _differ(embedding: Stored | None, output: Stored | None) -> bool:
    """Many tied checkpoints store a second copy. Training an output apart changes every row."""
    if not embedding or not output or embedding.shape != output.shape or len(output.shape) != 2:
        return False
    rows = np.arange(min(output.shape[0], 256))
    return not np.array_equal(embedding.read(rows), output.read(rows))


def _list_tensors(path: SourceFile, family: type[Family]) -> dict[str, Stored]:
    header_bytes, entries = read_header(path)
    stored = {}
    for name, entry in entries.items():
        if not (ours := family.checkpoint_name(name)):
            continue
        if (dtype := entry["dtype"]) not in KINDS:
            raise UserError(f"{path}: {name} is {dtype}; use a model in {', '.join(KINDS)}")
        offset = 8 + header_bytes + entry["data_offsets"][0]
        stored[ours] = Stored(path, offset, KINDS[dtype], tuple(entry["shape"]))
    return stored
