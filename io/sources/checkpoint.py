"""A Hugging Face checkpoint folder: config.json, safetensors files and a tokenizer."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from spmd.errors import UserError, about, reading
from spmd.io.sources import lora
from spmd.io.sources.paths import Locate
from spmd.io.sources.quantization_config import Scheme, read_schemes
from spmd.io.sources.quantized import join_quantized, spare_biases
from spmd.io.sources.safetensors_header import list_tensors
from spmd.io.sources.source import Source, TextAssets, drop_absent_mtp, find_tensors
from spmd.io.sources.stored import Stored
from spmd.io.sources.text_files import complete_text, read_json, read_text
from spmd.models.families.registry import family_of_config
from spmd.models.family import Family, SourceHints
from spmd.models.spec import ModelSpec

INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"  # which its earlier releases write, and no other


class Config(NamedTuple):
    named: type[Family]  # by `model_type`
    family: Family  # of the text model, if the named one wraps it
    spec: ModelSpec
    schemes: list[Scheme]


def open_checkpoint(
    folder: Path, text: TextAssets | None, rope_theta: float | None, locate: Locate = Path
) -> Source:
    named, family, spec, schemes = _read_config(folder, rope_theta)
    names = family.in_rope_order(family.checkpoint_names())
    stored: dict[str, Stored] = {}
    for file in _weight_files(folder, named):
        listed = list_tensors(locate(folder / file))
        stored |= {name: each for name, each in listed.items() if named.checkpoint_name(name)}
    with about(folder, "checkpoint"):
        stored = join_quantized(stored, schemes)
    stored = {ours: each for name, each in stored.items() if (ours := named.checkpoint_name(name))}
    stored = {ours: each for name, each in stored.items() if (ours := family.mtp_name(name))}
    spec = drop_absent_mtp(spec, names, stored)
    if spec.lm_head.tied:
        embedding, output = (names[r][0].pattern for r in ("embedding", "output"))
        if _differ(stored.get(embedding), stored.get(output)):  # transformers believes the weights
            spec = replace(spec, lm_head=replace(spec.lm_head, tied=False))
        else:
            stored.pop(output, None)
    with about(folder, "checkpoint"):
        tensors = find_tensors(spec, names, stored, spare_biases(stored))
    text = complete_text(text, folder) if text else read_text(folder / "tokenizer.json")
    return Source(folder, spec, tensors, text, is_converted=False, family=family, wrapper=named)


def refuse_adapter(folder: Path) -> None:
    """transformers would apply it, so the weights alone are another model."""
    for name in lora.CONFIG, lora.WEIGHTS, lora.PICKLED:
        if (folder / name).exists():
            raise UserError(
                f"{folder / name} belongs to a LoRA adapter; to merge it, name it with --lora and "
                "its base as the model, or move it away to run the base model"
            )


def read_spec(path: Path, rope_theta: float | None = None) -> ModelSpec:
    """`path` is a checkpoint's folder, or the config itself."""
    return _read_config(path, rope_theta).spec


def is_quantized(path: Path) -> bool:
    """`path` is a checkpoint's folder, or the config itself."""
    return bool(_read_config(path, None).schemes)


def _read_config(path: Path, rope_theta: float | None) -> Config:
    path = path / "config.json" if path.is_dir() else path
    raw = read_json(path)
    with about(path, "model config"):
        named = family_of_config(raw.get("model_type"))
        family = named.from_config(raw, SourceHints(rope_theta))
        text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else {}
        quantization = (text | raw).get("quantization_config")
        if quantization is None and (modelopt := path.with_name(MODELOPT_CONFIG)).exists():
            quantization = read_json(modelopt).get("quantization")
        return Config(named, family, family.spec(), read_schemes(quantization))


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
