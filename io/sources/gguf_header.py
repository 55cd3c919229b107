"""The metadata and tensor table of a GGUF file, or of the parts of a split one.

The gguf package gives the types and decodes the weights. Its own reader needs 11 s and 600 MB
for Llama 3's vocabulary, and believes any count that it reads.
"""

from functools import cache
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType as Value

from spmd.errors import UserError
from spmd.io.sources.cursor import Cursor, items, opened
from spmd.io.sources.paths import SourceFile
from spmd.io.sources.stored import Stored
from spmd.models.tensors import round_up

type Metadata = dict[str, Any]
NUMBERS = {
    Value.UINT8: "B",
    Value.INT8: "b",
    Value.UINT16: "H",
    Value.INT16: "h",
    Value.UINT32: "I",
    Value.INT32: "i",
    Value.UINT64: "Q",
    Value.INT64: "q",
    Value.FLOAT32: "f",
    Value.FLOAT64: "d",
    Value.BOOL: "?",
}


def read_gguf(paths: list[SourceFile]) -> tuple[Metadata, dict[str, Stored]]:
    (metadata, tensors), *others = map(read_part, paths)
    if (parts := metadata.get("split.count") or 1) != len(paths):
        raise UserError(f"{paths[0]} is one of {parts} parts, named like NAME-00001-of-00002.gguf")
    for _, more in others:
        tensors |= more
    if (total := metadata.get("split.tensors.count") or len(tensors)) != len(tensors):
        raise UserError(f"{paths[0]} and its other parts hold {len(tensors)} of {total} tensors")
    return metadata, tensors


def keys_under(metadata: Metadata, prefix: str) -> Metadata:
    """Returns the entries whose keys start with the prefix, with the prefix taken off."""
    return {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}


def read_part(path: SourceFile) -> tuple[Metadata, dict[str, Stored]]:
    with opened(path, "GGUF file") as cursor:
        if cursor.take(4) != b"GGUF":
            raise ValueError("it does not start with GGUF")
        if (version := cursor.number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}, not a little-endian 2 or 3")
        tensors, keys = map(items, cursor.numbers("Q", 2))
        metadata = {_string(cursor): _value(cursor, Value(cursor.number("I"))) for _ in keys}
        table = [_table_entry(cursor) for _ in tensors]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.40}")
        start = round_up(cursor.position, alignment)
        stored = {name: Stored(path, start + at, kind, shape) for name, shape, kind, at in table}
        _check_layout(stored, start, alignment, cursor.size)
        return metadata, stored


def _string(cursor: Cursor) -> str:
    return cursor.take(cursor.number("Q")).decode()


def _value(cursor: Cursor, kind: Value) -> Any:
    if kind != Value.ARRAY:
        return _string(cursor) if kind == Value.STRING else cursor.number(NUMBERS[kind])
    kind, count = Value(cursor.number("I")), cursor.number("Q")
    if kind in NUMBERS:
        return cursor.numbers(NUMBERS[kind], count)
    return [_value(cursor, kind) for _ in items(count)]


def _table_entry(cursor: Cursor) -> tuple[str, tuple[int, ...], Kind, int]:
    name, dimensions = _string(cursor), cursor.number("I")
    if not 1 <= dimensions <= 4:
        raise ValueError(f"{name!r:.80} has {dimensions} dimensions")
    shape, kind = tuple(cursor.numbers("Q", dimensions))[::-1], Kind(cursor.number("I"))
    _check_decodable(kind)
    if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        raise ValueError(f"the rows of {name!r:.80} are not whole {kind.name} blocks")
    return name, shape, kind, cursor.number("Q")


@cache
def _check_decodable(kind: Kind) -> None:
    try:
        gguf.quants.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise UserError(
            f"{kind.name} weights cannot be decoded; use another quantisation"
        ) from None


def _check_layout(stored: dict[str, Stored], end: int, alignment: int, size: int) -> None:
    """Tensors follow each other, so a damaged offset or type shows as a gap or an overlap."""
    for name, tensor in sorted(stored.items(), key=lambda item: item[1].offset):
        if tensor.offset != round_up(end, alignment):
            raise ValueError(f"{name!r:.80} is not where the tensor before it ends")
        if (end := tensor.offset + tensor.size) > size:
            raise ValueError(f"it is cut short, in {name!r:.80}")
