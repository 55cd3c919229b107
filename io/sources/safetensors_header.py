"""The table of tensors in a safetensors file."""

import os
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from spmd.errors import reading
from spmd.io.sources.cursor import MAX_HEADER_BYTES
from spmd.io.sources.paths import SourceFile


def read_header(path: SourceFile) -> tuple[int, dict[str, Any]]:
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
