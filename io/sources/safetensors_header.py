"""The table of tensors in a safetensors file."""

import os
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
from gguf import GGMLQuantizationType as Kind
from safetensors import SafetensorError, safe_open

from spmd.errors import reading
from spmd.io.sources.cursor import MAX_HEADER_BYTES
from spmd.io.sources.paths import SourceFile
from spmd.io.sources.stored import FLOAT_KINDS, Raw, Stored

KINDS = {kind.name: kind for kind in FLOAT_KINDS}


def list_tensors(path: SourceFile) -> dict[str, Stored]:
    header_bytes, entries = _read_header(path)
    stored: dict[str, Stored] = {}
    for name, entry in entries.items():
        dtype, shape = entry["dtype"], tuple(entry["shape"])
        offset = 8 + header_bytes + entry["data_offsets"][0]
        if dtype in KINDS:
            stored[name] = Stored(path, offset, KINDS[dtype], shape)
        else:  # of these, only I32 and types of one byte are ever read
            stored[name] = Raw(path, offset, Kind.I32 if dtype == "I32" else Kind.I8, shape, dtype)
    return stored


def _read_header(path: SourceFile) -> tuple[int, dict[str, Any]]:
    """Returns the header's length and its entries.

    The library checks the header. It would also map the whole file, so we do the reading.
    """
    with reading(path, "safetensors file", SafetensorError), path.open("rb") as file:
        length = int.from_bytes(start := file.read(8), "little")
        header = file.read(length) if length < MAX_HEADER_BYTES else b""
        if local := getattr(file, "name", None):
            safe_open(local, "numpy")
        else:  # it takes only paths, so it gets the header with a hole in place of the weights
            with NamedTemporaryFile() as sparse:
                sparse.write(start + header)
                sparse.truncate(file.seek(0, os.SEEK_END))
                safe_open(sparse.name, "numpy")
        entries = msgspec.json.decode(header)
    entries.pop("__metadata__", None)
    return length, entries
