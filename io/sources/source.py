"""What repacking needs from a model in any format, and finding its tensors by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Kind
from msgspec.structs import replace
from tokenizers import Tokenizer

from spmd.errors import UserError
from spmd.io.model_file import Provenance
from spmd.io.sources.integer_groups import WholeTensors
from spmd.io.sources.stored import Selected, Stored
from spmd.io.sources.transposed import Transposed
from spmd.models.family import Family
from spmd.models.spec import ModelSpec
from spmd.models.tensor_names import Name, Names
from spmd.models.tensors import Tensor
from spmd.text.spec import SamplingDefaults, TextSpec

type Tensors = dict[str, list[Selected]]  # by our name: one for each expert


class TextAssets(NamedTuple):
    tokenizer_json: str
    spec: TextSpec
    parsed: Tokenizer | None = None  # of `tokenizer_json`, kept while the source is being opened

    def completed_by(self, own: TextSpec) -> "TextAssets":
        """A bare tokenizer leaves the template, the stop tokens and sampling to the source."""
        template = self.spec.chat_template or own.chat_template
        stop_ids = tuple(sorted({*own.stop_ids, *self.spec.stop_ids}))
        named = own.named_tokens | self.spec.named_tokens
        has_sampling = self.spec.chat_template and self.spec.sampling != SamplingDefaults()
        sampling = self.spec.sampling if has_sampling else own.sampling
        return TextAssets(self.tokenizer_json, TextSpec(template, named, stop_ids, sampling))


@dataclass(frozen=True)
class Source:
    path: Path
    spec: ModelSpec
    tensors: Tensors
    text: TextAssets
    is_converted: bool  # a GGUF or .m file, whose maker has already chosen its formats
    family: Family
    wrapper: type[Family] | None = None  # the family that a checkpoint's config names
    provenance: Provenance = field(default_factory=Provenance)

    def checkpoint_name(self, stored: str) -> str | None:
        """A checkpoint's name as the family has it, or None if the model has no use for it."""
        name = (self.wrapper or self.family).checkpoint_name(stored)
        return name and self.family.mtp_name(name)


def drop_absent_mtp(spec: ModelSpec, names: Names, stored: Mapping[str, Stored]) -> ModelSpec:
    """Fine-tunes and conversions often leave the MTP head out, and keep its line in the config."""
    tensors = (each for each in spec.tensors() if each.role == "mtp_projection")
    spelled = (spell(name, tensor)[0] for tensor in tensors for name in names[tensor.role])
    return replace(spec, mtp=None) if spec.mtp and not stored.keys() & spelled else spec


def find_tensors(
    spec: ModelSpec, names: Names, stored: Mapping[str, Stored], spare: Collection[str] = ()
) -> Tensors:
    """Every tensor that the spec calls for. Any other in `stored` is refused, unless `spare`."""
    found, used, whole = {}, set(spare), WholeTensors()
    for tensor in spec.tensors():
        if not (candidates := names.get(tensor.role)):
            raise UserError(f"this format has no name for {tensor.name}")
        name = next((n for n in candidates if spell(n, tensor)[0] in stored), candidates[0])
        if missing := [each for each in spell(name, tensor) if each not in stored]:
            raise UserError(f"there is no tensor {missing[0]}, which the model calls for")
        found[tensor.name] = [
            matrix
            for each in spell(name, tensor)
            for matrix in select(tensor, name, each, stored[each], whole)
        ]
        used.update(spell(name, tensor))
    # A tensor that we would skip means arithmetic that we would skip.
    if unused := stored.keys() - used:
        raise UserError(f"{min(unused):.100} has no place in a {spec.family} model")
    return found


def spell(name: Name, tensor: Tensor) -> list[str]:
    count = tensor.experts if name.is_per_expert else 1
    return [name.pattern.format(layer=tensor.layer, expert=n) for n in range(count)]


def select(
    tensor: Tensor, name: Name, spelled: str, stored: Stored, whole: WholeTensors | None = None
) -> list[Selected]:
    """What in `stored` is this tensor's: one matrix or vector, or one for each expert."""
    shape, rows = name.rows(tensor)
    if name.is_transposed and stored.kind != Kind.MXFP4:
        stored = Transposed.of(stored, spelled, whole or WholeTensors())
    stack = [tensor.experts] if tensor.experts and not name.is_per_expert else []
    expected = (*stack, *shape, *tensor.source_shape[1:])
    is_vector, heads = tensor.columns is None, None
    if name.is_transposed_by_head:
        expected, heads = (*shape, tensor.rows.size), rows.reshape(tensor.rows.parts, -1)
        rows = np.arange(tensor.rows.source_length)
    if not stored.has_shape(expected) or stored.shape[-1:] != expected[-1:]:
        raise UserError(f"{spelled} is {stored.shape}, but the model's settings say {expected}")
    starts = [expert * prod(shape) for expert in range(prod(stack))]
    return [
        Selected(stored, rows, is_vector, at, name.columns, name.convert, heads) for at in starts
    ]
