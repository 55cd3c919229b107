"""What repacking needs from a model in any format, and finding its tensors by name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from spmd.errors import UserError
from spmd.io.sources.stored import Stored
from spmd.io.spec import ModelSpec, SamplingDefaults, TextSpec
from spmd.io.tensors import Tensor, inventory

# By role, the names that a tensor may have. Those with {expert} are one expert's.
Names = Mapping[str, tuple[str, ...]]
Tensors = dict[str, list[Stored]]  # by our name: one for each expert
FUSED = ("gate_up", "input_linear")  # in the names of tensors with each expert's gate, then its up


class Text(NamedTuple):
    tokenizer_json: str
    spec: TextSpec

    def completed_by(self, own: TextSpec) -> "Text":
        """A bare tokenizer leaves the template, the stop tokens and sampling to the source."""
        template = self.spec.chat_template or own.chat_template
        stop_ids = tuple(sorted({*own.stop_ids, *self.spec.stop_ids}))
        named = own.named_tokens | self.spec.named_tokens
        has_sampling = self.spec.chat_template and self.spec.sampling != SamplingDefaults()
        sampling = self.spec.sampling if has_sampling else own.sampling
        return Text(self.tokenizer_json, TextSpec(template, named, stop_ids, sampling))


@dataclass(frozen=True)
class Source:
    path: Path
    spec: ModelSpec
    tensors: Tensors
    text: Text
    is_converted: bool  # a GGUF or .m file, whose maker has already chosen its formats


def find_tensors(
    spec: ModelSpec, names: Names, stored: Mapping[str, Stored], harmless: tuple[str, ...] = ()
) -> Tensors:
    """Every tensor that the spec calls for, and no others but those ending in a `harmless` name."""
    found, used = {}, set()
    for tensor in inventory(spec):
        candidates = [
            [pattern.format(layer=tensor.layer, expert=n) for n in range(count)]
            for pattern in names[tensor.role]
            for count in [tensor.experts if "{expert}" in pattern else 1]
        ]
        chosen = next((each for each in candidates if each[0] in stored), candidates[0])
        if missing := [name for name in chosen if name not in stored]:
            raise UserError(f"there is no tensor {missing[0]}, which the model calls for")
        found[tensor.name] = [
            each for name in chosen for each in _experts(tensor, name, stored[name])
        ]
        if len(found[tensor.name]) != tensor.experts:
            raise UserError(f"{chosen[0]} does not hold {tensor.experts} experts")
        used.update(chosen)
    # A tensor that we would skip means arithmetic that we would skip.
    for name in sorted(stored.keys() - used):
        if not name.endswith(harmless):
            raise UserError(f"{name:.100} has no place in a {spec.family} model")
    return found


def _experts(tensor: Tensor, name: str, stored: Stored) -> list[Stored]:
    expected, fused = tensor.source_shape, any(mark in name for mark in FUSED)
    if stacked := tensor.role.startswith("expert_") and len(stored.shape) == 3:
        expected = (tensor.experts, expected[0] * (1 + fused), expected[1])
    if stored.shape != expected:
        raise UserError(f"{name} is {stored.shape}, but the model's settings say {expected}")
    if not stacked:
        return [stored]
    pieces = stored.split(tensor.experts * (1 + fused))
    return pieces[tensor.role == "expert_up" :: 2] if fused else pieces


def interleave_heads(spec: ModelSpec, tensors: Tensors) -> Tensors:
    """Marks queries and keys as stored for a rope that turns adjacent pairs."""
    return {
        name: [replace(each, interleaved=spec.head_dim) for each in stored]
        if name.endswith((".query", ".key", ".query_bias", ".key_bias"))
        else stored
        for name, stored in tensors.items()
    }
