"""A GGUF model: its family reads the keys, and names the tensors."""

from pathlib import Path

from spmd.errors import UserError, about
from spmd.io.sources.fp4 import with_gguf_scales
from spmd.io.sources.gguf_header import Metadata, keys_under, read_gguf, read_part
from spmd.io.sources.gguf_text import gguf_text
from spmd.io.sources.paths import Locate, SourceFile, gguf_parts
from spmd.io.sources.source import Source, TextAssets, drop_absent_mtp, find_tensors, spell
from spmd.io.sources.stored import Stored
from spmd.models.families.registry import family_of_gguf
from spmd.models.family import Family, SourceHints
from spmd.models.gguf_keys import check_head_size
from spmd.models.spec import ModelSpec
from spmd.models.tensor_names import Names

EMBEDDING, OUTPUT, DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


def open_gguf(
    path: Path, text: TextAssets | None, rope_theta: float | None, locate: Locate = Path
) -> Source:
    metadata, stored = read_gguf(list(map(locate, gguf_parts(path))))
    with about(locate(path), "GGUF model"):
        family = _read_family(metadata, stored, rope_theta)
        stored.pop(DIVISORS, None)
        names = family.in_rope_order(family.gguf_names(), family.gguf_permuted)
        spec = family.spec()
        stored = with_gguf_scales(stored, _own_scales(spec, names))
        weights = {ours: each for name, each in stored.items() if (ours := family.gguf_name(name))}
        spec = drop_absent_mtp(spec, names, weights)
        tensors = find_tensors(spec, names, weights)
        text = gguf_text(metadata, text)
        return Source(path, spec, tensors, text, is_converted=True, family=family)


def read_gguf_text(file: SourceFile) -> TextAssets:
    metadata, _ = read_part(file)
    with about(file, "GGUF model"):
        return gguf_text(metadata)


def _read_family(metadata: Metadata, stored: dict[str, Stored], rope_theta: float | None) -> Family:
    if metadata.get("general.type") == "adapter":
        raise UserError("it is a LoRA adapter; merge its PEFT form into its model with --lora")
    architecture = str(metadata.get("general.architecture"))
    keys = keys_under(metadata, f"{architecture}.")
    kind = family_of_gguf(architecture, keys)
    if rotated := keys_under(metadata, "prism."):
        raise UserError(f"prism.{min(rotated):.60} is not supported: the weights are transformed")
    if EMBEDDING not in stored:
        raise UserError(f"there is no tensor {EMBEDDING}")
    config = kind.config_from_gguf(keys) | {
        "vocab_size": stored[EMBEDDING].shape[0],
        "tie_word_embeddings": OUTPUT not in stored,
        **{field: name in stored for field, name in kind.gguf_flags.items()},
    }
    family = kind.from_config(
        config, SourceHints(rope_theta, True, _divisors(stored.get(DIVISORS)), frozenset(stored))
    )
    unread = {key: value for key, value in keys.items() if key not in kind.gguf_keys}
    check_head_size(architecture, unread, family.head_size(0), family.rotary_size(0))
    return family


def _own_scales(spec: ModelSpec, names: Names) -> set[str]:
    """The tensors that are named as a matrix's `.scale` is, but have a role of their own."""
    named = ((name, tensor) for tensor in spec.tensors() for name in names.get(tensor.role, ()))
    return {spell(name, tensor)[0] for name, tensor in named if name.pattern.endswith(".scale")}


def _divisors(stored: Stored | None) -> list[float] | None:
    """Llama 3's rope scaling has no keys, only a divisor for each frequency."""
    if stored is None:
        return None
    if len(stored.shape) != 1 or not 0 < stored.shape[0] <= 512:
        raise UserError(f"{DIVISORS} is {stored.shape}, which is no list of frequencies")
    if not ((divisors := stored.read_all()) > 0).all():
        raise UserError(f"{DIVISORS} is not positive")
    return list(map(float, divisors))
