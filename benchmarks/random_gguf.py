"""Writes a GGUF of random weights in a real model's shape, which llama.cpp runs too.

The shape's folder has its config.json, and in gguf.json the keys that llama.cpp's converter writes.

python benchmarks/random_gguf.py tests/shapes/qwen3.5-27b q4_k.gguf --layers 8 --kind Q4_K
llama-quantize --allow-requantize q4_k.gguf model.gguf Q4_K_M
"""

import json
from functools import cache
from itertools import chain, islice, product
from math import prod
from pathlib import Path
from typing import Any, Literal

import cyclopts
import gguf
import numpy as np
from numpy.typing import NDArray
from shapes import first_layers, read_family
from tokenizers import pre_tokenizers

from spmd.models.family import Family
from spmd.models.tensors import Sensitivity, Tensor

Kind = Literal["Q4_0", "Q4_K", "MXFP4", "Q8_0"]
BLOCKS = {
    "Q4_0": [("scale", "<f2"), ("codes", "u1", 16)],
    "Q8_0": [("scale", "<f2"), ("codes", "u1", 32)],
    "Q4_K": [("scale", "<f2"), ("minimum", "<f2"), ("factors", "u1", 12), ("codes", "u1", 128)],
    "MXFP4": [("exponent", "u1"), ("codes", "u1", 16)],
}


def write(
    folder: Path,
    out: Path,
    *,
    layers: int | None = None,
    vocabulary: int | None = None,
    kind: Kind = "Q4_0",
) -> None:
    family = read_family(folder, layers, vocabulary)
    writer, names = gguf.GGUFWriter(out, family.gguf_architecture), family.gguf_names()
    _add_keys(writer, folder, family)
    _add_tokenizer(writer, family.vocab_size)
    tensors = {}
    for tensor in family.spec().tensors():
        # The converter merges these projections for the dense model only.
        is_merged = family.gguf_architecture == "qwen35" and tensor.role.startswith("delta")
        name = names[tensor.role][-1 if is_merged else 0]
        stack = [tensor.experts] if tensor.experts else []
        shape = *stack, *name.rows(tensor).shape, *tensor.source_shape[1:]
        tensors[name.pattern.format(layer=tensor.layer)] = tensor, shape
    rng = np.random.default_rng(0)
    for spelled, (tensor, shape) in tensors.items():
        if tensor.columns and tensor.sensitivity is not Sensitivity.UNQUANTIZED:
            own = "Q8_0" if kind == "MXFP4" and not tensor.experts else kind  # as gpt-oss has them
            writer.add_tensor(
                spelled, _blocks(own, shape), raw_dtype=gguf.GGMLQuantizationType[own]
            )
        else:
            values = _floats(tensor, shape, rng).astype(np.float32)
            writer.add_tensor(spelled, np.atleast_1d(values.squeeze()))
    if family.gguf_architecture == "gemma4":  # proportional rope, as the converter stores it
        last = family.rope(family.num_hidden_layers - 1)
        assert last
        writer.add_tensor("rope_freqs.weight", np.where(last.frequencies, 1, 1e30).astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_keys(writer: gguf.GGUFWriter, folder: Path, family: Family) -> None:
    keys, layers = json.loads((folder / "gguf.json").read_text()), family.num_hidden_layers
    keys |= first_layers(keys, keys["block_count"], layers) | {"block_count": layers}
    keys.pop("nextn_predict_layers", None)
    for key, value in keys.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"{family.gguf_architecture}.{key}", value, kind)


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Every id has text, and a merge as in Qwen's tokenizers, whose memory is mostly merges."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = product(letters, letters)
    triples = product(map("".join, product(letters, letters)), letters)
    merges = list(islice(chain(pairs, triples), size - len(letters)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*letters, *map("".join, merges)])
    writer.add_token_types([gguf.TokenType.NORMAL] * size)
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_chat_template("{{ messages[-1].content }}")


@cache
def _blocks(kind: Kind, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Centred on zero, and sized so that a row's length is about 1."""
    rng, (values, _) = (
        np.random.default_rng(shape),
        gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]],
    )
    blocks = np.empty(prod(shape) // values, BLOCKS[kind])
    blocks["codes"] = rng.integers(256, size=blocks["codes"].shape, dtype=np.uint8)
    step = 0.2 * shape[-1] ** -0.5
    if kind == "MXFP4":
        blocks["exponent"] = 128 + round(np.log2(step))
    elif kind != "Q4_K":
        blocks["scale"] = rng.choice([-step, step], len(blocks)) / (16 if kind == "Q8_0" else 1)
    else:
        blocks["factors"] = 0x66  # each scale equals its minimum, and they average 30
        blocks["scale"] = step / 30
        blocks["minimum"] = 7.5 * blocks["scale"]
    return blocks.view(np.uint8).reshape(*shape[:-1], -1)


def _floats(tensor: Tensor, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[Any]:
    if tensor.role == "decay_rate":  # heads that remember for a few positions, up to thousands
        return -np.exp(rng.uniform(-7, 0, shape))
    if tensor.role.endswith("norm"):
        return np.ones(shape)
    return rng.standard_normal(shape) / np.sqrt(shape[-1])


if __name__ == "__main__":
    cyclopts.run(write)
