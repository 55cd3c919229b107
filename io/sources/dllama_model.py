"""distributed-llama's .m file: a header of integers, then nameless tensors in a fixed order."""

from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Kind

from spmd.errors import UserError
from spmd.io.sources.cursor import Cursor, opened
from spmd.io.sources.source import Source, Tensors, TextAssets, select
from spmd.io.sources.stored import Stored
from spmd.models.families.registry import family_of_config
from spmd.models.family import SourceHints
from spmd.models.spec import ModelSpec
from spmd.models.tensor_names import ROPE_ROLES, Name, Names
from spmd.models.tensors import Tensor

MAGIC, OLD_MAGICS = 0x0A00ABCD, (0xABCD00, 0xABCD01)
LLAMA = 0xABCD00
FAMILIES = {LLAMA: "llama", 0xABCD01: "qwen3", 0xABCD02: "qwen3_moe"}
KINDS = {0: Kind.F32, 1: Kind.F16, 2: Kind.Q4_0, 3: Kind.Q8_0}
EPSILONS = {5: 1e-5, 6: 1e-6}
HALVES_ROPE, LLAMA3_ROPE = 1, 2
ALWAYS_F32 = ("embedding", "router")  # and all vectors
Key = IntEnum(
    "Key",
    "VERSION ARCH DIM FFN LAYERS HEADS KV_HEADS EXPERTS ACTIVE VOCABULARY CONTEXT ACTIVATION THETA "
    "WEIGHTS FACTOR LOW HIGH ORIGINAL ROPE HEAD_DIM EPSILON EXPERT_WIDTH",
    start=0,
)
CONFIG_KEYS = {
    "hidden_size": Key.DIM,
    "intermediate_size": Key.FFN,
    "num_hidden_layers": Key.LAYERS,
    "num_attention_heads": Key.HEADS,
    "num_key_value_heads": Key.KV_HEADS,
    "num_experts": Key.EXPERTS,
    "num_experts_per_tok": Key.ACTIVE,
    "vocab_size": Key.VOCABULARY,
    "max_position_embeddings": Key.CONTEXT,
    "rope_theta": Key.THETA,
    "head_dim": Key.HEAD_DIM,
    "moe_intermediate_size": Key.EXPERT_WIDTH,
}
ROPE_KEYS = {
    "factor": Key.FACTOR,
    "low_freq_factor": Key.LOW,
    "high_freq_factor": Key.HIGH,
    "original_max_position_embeddings": Key.ORIGINAL,
}


def open_dllama(path: Path, text: TextAssets | None, rope_theta: float | None) -> Source:
    with opened(path, "distributed-llama model") as cursor:
        if (magic := cursor.number("i")) != MAGIC:
            old = "it is in an old format; convert it again"
            raise ValueError(old if magic in OLD_MAGICS else "its magic number is wrong")
        header: dict[int, int] = {Key(key): value for key, value in read_pairs(cursor).items()}
        kind = family_of_config(_choice(header, Key.ARCH, FAMILIES))
        family = kind.from_config(_config(header), SourceHints(rope_theta, True))
        spec = family.spec()
        is_adjacent = header[Key.ARCH] == LLAMA and header.get(Key.ROPE) != HALVES_ROPE
        names: Names = {each.role: (Name("{expert}"),) for each in spec.tensors()}
        names = family.in_rope_order(names, ROPE_ROLES if is_adjacent else ())
        tensors = _locate(path, cursor, spec, names, _choice(header, Key.WEIGHTS, KINDS))
        if not text:
            raise UserError("a .m file holds no tokenizer; give its .t file with --tokenizer")
        return Source(path, spec, tensors, text, is_converted=True, family=family)


def read_pairs(cursor: Cursor) -> dict[int, int]:
    """The header that .m and .t files share: its size, then keys and values."""
    size = cursor.number("i")
    if size % 8 or not 8 < size <= 4096:
        raise ValueError(f"its header claims {size} bytes")
    numbers = cursor.numbers("i", size // 4 - 2)
    return dict(zip(numbers[::2], numbers[1::2], strict=True))


def _choice(header: dict[int, int], key: Key, choices: dict[int, Any], default: int = -1) -> Any:
    if (value := header.get(key, default)) not in choices:
        raise UserError(f"{key.name.lower()} type {value:#x} is not supported")
    return choices[value]


def _config(header: dict[int, int]) -> dict[str, Any]:
    config: dict[str, Any] = {"head_dim": None, "norm_topk_prob": True}
    config |= {name: header[key] for name, key in CONFIG_KEYS.items() if header.get(key)}
    config["rms_norm_eps"] = _choice(header, Key.EPSILON, EPSILONS, default=5)
    config["hidden_act"] = _choice(header, Key.ACTIVATION, {0: "gelu", 1: "silu"}, default=1)
    is_scaled = _choice(
        header, Key.ROPE, {0: False, HALVES_ROPE: False, LLAMA3_ROPE: True}, default=0
    )
    if header[Key.ARCH] == LLAMA and is_scaled and header.get(Key.FACTOR, 1) != 1:
        rope = {name: header.get(key) for name, key in ROPE_KEYS.items()}
        config["rope_scaling"] = {"rope_type": "llama3", **rope}
    return config


def _locate(path: Path, cursor: Cursor, spec: ModelSpec, names: Names, kind: Kind) -> Tensors:
    tensors: Tensors = {}
    offset = cursor.position
    for tensor in _file_order(spec):
        its_kind = Kind.F32 if tensor.role in ALWAYS_F32 or not tensor.columns else kind
        if its_kind in (Kind.Q4_0, Kind.Q8_0) and tensor.source_shape[-1] % 32:
            raise ValueError(f"the rows of {tensor.name} are not whole blocks")
        stored = Stored(path, offset, its_kind, tensor.source_shape)
        if (offset := offset + stored.size) > cursor.size:
            raise ValueError(f"it is cut short, in {tensor.name}, or its header is damaged")
        (name,) = names[tensor.role]
        tensors.setdefault(tensor.name, []).extend(select(tensor, name, tensor.name, stored))
    if offset < cursor.size:
        raise ValueError(f"it has {cursor.size - offset} bytes more than its header describes")
    return tensors


def _file_order(spec: ModelSpec) -> Iterator[Tensor]:
    embedding, final_norm, output = (each for each in spec.tensors() if each.layer is None)
    yield embedding
    for layer in range(len(spec.layers)):
        held = {t.role: t for half in (0, 1) for t in spec.sublayer_tensors(2 * layer + half)}
        ffn = ["gate", "down", "up"]
        if "router" in held:
            ffn = ["router", *[f"expert_{role}" for role in ffn] * held["expert_up"].experts]
        norms = ["query_norm", "key_norm", "attention_norm", "ffn_norm"]
        roles = ["query", "key", "value", "attention_output", *ffn, *norms]
        yield from (held[role] for role in roles if role in held)
    yield from (final_norm, output)
