"""Merging a PEFT LoRA adapter into a source of any format, as its rows are read.

An adapter has a checkpoint's names and order. The family's selections take both it and the source
to our own order, where they are added.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from gguf import GGMLQuantizationType as Kind
from msgspec import structs

from spmd.errors import UserError, about
from spmd.io.sources.lora_config import LoraConfig, read_lora_config
from spmd.io.sources.safetensors_header import list_tensors
from spmd.io.sources.source import Source, select, spell
from spmd.io.sources.stored import Raw, Selected, Stored
from spmd.io.sources.text_files import read_json
from spmd.kernels.formats import Floats
from spmd.models.selections import Indexes

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
FUSED_EXPERTS = "gate_up_proj", "down_proj"  # in the order in which PEFT wraps them


class Changes(NamedTuple):
    """An adapter's tensors by a checkpoint's names, in the order in which they apply."""

    bases: dict[str, Stored]  # that replace the base model's, and keep its ties
    copies: dict[str, Stored]  # that were trained whole: `modules_to_save`, and biases
    updates: dict[str, Stored]


@dataclass(frozen=True)
class Update(Stored):
    """scale * B A, with the shape of the matrix or the stack of experts that it is added to."""

    a: Stored  # [experts * rank, columns]
    b: Stored  # [rows, rank * experts]
    scale: float
    is_embedding: bool  # then the product is transposed
    magnitudes: Stored | None  # DoRA's length of each row

    def read(self, rows: Indexes) -> Floats:
        """The rows are of one expert."""
        if self.is_embedding:
            left = np.stack(
                [self.a.read(np.array([n]))[0, rows] for n in range(self.a.shape[0])], 1
            )
            right = self.b.read_all().T
        else:
            experts, expert = self.row_count // self.shape[-2], rows[0] // self.shape[-2]
            left = self.b.read(rows % self.shape[-2])[:, expert::experts]
            right = self.a.read(expert * left.shape[1] + np.arange(left.shape[1]))
        values: Floats = left * np.float32(self.scale) @ right
        return values


def read_config(folder: Path) -> LoraConfig:
    if not (folder / CONFIG).is_file():
        raise UserError(f"--lora takes a PEFT adapter's folder, and there is no {folder / CONFIG}")
    raw = read_json(folder / CONFIG)
    with about(folder / CONFIG, "adapter config"):
        return read_lora_config(raw)


def merge_adapter(source: Source, folder: Path) -> Source:
    config = read_config(folder)
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} has no {WEIGHTS}; PEFT can save a {PICKLED} as one")
    stored = list_tensors(folder / WEIGHTS)
    with about(folder, f"adapter for {source.path.name}"):
        changes = _sort_tensors(stored, config, source)
        if not any(changes):
            raise UserError("it has no tensor for the text model")
        return _merged(source, changes)


def digest(folder: Path) -> str:
    """Tells an adapter from its other checkpoints, which often have the same name."""
    state = xxhash.xxh3_64()
    for name in CONFIG, WEIGHTS:
        with (folder / name).open("rb") as file:
            while data := file.read(1 << 24):
                state.update(data)
    return state.hexdigest()


def _sort_tensors(stored: Mapping[str, Stored], config: LoraConfig, source: Source) -> Changes:
    changes = Changes({}, {}, {})
    factors: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in stored.items():
        if isinstance(tensor, Raw):
            raise UserError(f"{name:.100} is {tensor.type_name}")
        name = name.removeprefix("base_model.model.")
        if match := FACTOR.fullmatch(name):
            factors[match[1]][match[2]] = tensor
        elif ours := source.checkpoint_name(name.replace(".base_layer.", ".")):
            is_base = ".base_layer." in name or config.ensure_weight_tying
            (changes.bases if is_base else changes.copies)[ours] = tensor
    for module, parts in factors.items():
        is_stack = module.removesuffix(".base_layer").endswith(".experts")
        target = _stack_name(module, factors, config) if is_stack else module
        if ours := source.checkpoint_name(target if is_stack else f"{target}.weight"):
            changes.updates[ours] = _update(target, parts, config, is_stack)
    return changes


def _stack_name(module: str, factors: Mapping[str, object], config: LoraConfig) -> str:
    """PEFT wraps the module once for each parameter, and does not save which is which."""
    outer = module.removesuffix(".base_layer")
    targets = tuple(f".{each}" for each in config.target_parameters or ())
    names = [name for each in FUSED_EXPERTS if f".{(name := f'{outer}.{each}')}".endswith(targets)]
    wrappers = [each for each in (f"{outer}.base_layer", outer) if each in factors]
    if len(names) != len(wrappers):
        raise UserError(f"the tensors of {outer:.100} do not match target_parameters")
    return names[wrappers.index(module)]


def _update(target: str, parts: dict[str, Stored], config: LoraConfig, is_stack: bool) -> Update:
    is_embedding = "embedding_A" in parts
    if config.use_dora and (is_embedding or is_stack):
        raise UserError(f"use_dora is not supported for {target:.100}")
    names = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
    if parts.keys() != (wanted := {*names, *["magnitude_vector"] * config.use_dora}):
        raise UserError(f"{target:.100} has {sorted(parts)}, and should have {sorted(wanted)}")
    a, b, rank = parts[names[0]], parts[names[1]], config.rank(target)
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[1]:
        raise UserError(f"the factors of {target:.100} are {b.shape} and {a.shape}")
    if a.shape[0] % rank if is_stack else a.shape[0] != rank:
        raise UserError(f"{target:.100} has rank {a.shape[0]}, but the config says {rank}")
    shape = (a.shape[1], b.shape[0]) if is_embedding else (b.shape[0], a.shape[1])
    if (magnitudes := parts.get("magnitude_vector")) and not magnitudes.has_shape(shape[:1]):
        raise UserError(f"{target:.100} has {shape[0]} rows, but {magnitudes.shape} magnitudes")
    stacked = (a.shape[0] // rank, *shape) if is_stack else shape
    scale = config.scale(target)
    return Update(a.path, a.offset, Kind.F32, stacked, a, b, scale, is_embedding, magnitudes)


def _merged(source: Source, changes: Changes) -> Source:
    names = source.family.in_rope_order(source.family.checkpoint_names())
    embedding, output = (names[role][0].pattern for role in ("embedding", "output"))
    spec, tensors = source.spec, dict(source.tensors)
    if spec.lm_head.tied:
        shared = changes.bases.pop(output, None) or changes.bases.get(embedding)
        # Training changes one end without the other, even if the base model ties them.
        if {embedding, output} & {*changes.copies, *changes.updates}:
            spec = structs.replace(spec, lm_head=structs.replace(spec.lm_head, tied=False))
            tensors["output"] = tensors["embedding"]
        if shared:
            ends = [embedding] if spec.lm_head.tied else [embedding, output]
            changes.bases.update(dict.fromkeys(ends, shared))

    unused = {name for each in changes for name in each}
    for tensor in spec.tensors():
        matrices = tensors[tensor.name] = list(tensors[tensor.name])
        for each, name in product(changes, names.get(tensor.role, ())):
            for first, spelled in enumerate(spell(name, tensor)):
                if stored := each.get(spelled):
                    unused.discard(spelled)
                    for n, own in enumerate(select(tensor, name, spelled, stored), first):
                        matrices[n] = _changed(matrices[n], own, spelled)
    if unused:
        raise UserError(f"{min(unused):.100} has no place in this {spec.family} model")
    return replace(source, spec=spec, tensors=tensors)


def _changed(base: Selected, own: Selected, name: str) -> Selected:
    if not isinstance(own.stored, Update):
        return own
    if own.is_vector or own.convert or base.update:
        raise UserError(f"an adapter of {name} is not supported")
    lengths = own.stored.magnitudes
    if lengths and own.heads is not None:
        raise UserError(f"use_dora is not supported for {name}")
    magnitudes = Selected(lengths, own.rows, is_vector=True) if lengths else None
    return replace(base, update=own, magnitudes=magnitudes)
