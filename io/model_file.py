"""Reading the HDF5 model file. docs/file-format.md is its specification."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgspec
import xxhash

from spmd.io.errors import UserError, reading
from spmd.io.spec import ModelSpec, Record, TextSpec
from spmd.io.tensors import Tensor, inventory
from spmd.kernels.formats import BLOCK, FORMATS, LANES

FORMAT_NAME = "spmd-model"
FORMAT_VERSION = 1
ALIGNMENT = 4096
CHECKSUM_BYTES = 1 << 20
IDENTITY = ("header", "tokenizer", "checksums")  # the datasets that the content id is a hash of


class Header(Record, frozen=True):
    spec: ModelSpec
    text: TextSpec
    quant: str
    formats: dict[str, str]  # of each matrix; vectors are f32

    def stored_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """In bytes: [panels, strips, run] for a matrix."""
        if tensor.columns is None:
            return (4 * tensor.rows.length,)
        panels, tile_bytes = tensor.columns.units, FORMATS[self.formats[tensor.name]].tile_bytes
        run_tiles = tensor.columns.length // panels // BLOCK
        return (panels, tensor.rows.length // LANES, run_tiles * tile_bytes)


class Extent(NamedTuple):
    offset: int
    size: int


@dataclass(frozen=True)
class Manifest:
    """All that a rank needs to map its shard. Rank 0 reads it and sends it to the others."""

    path: Path
    content_id: str
    header: Header
    extents: dict[str, Extent]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        with open_model(path) as file:
            if content_id(file) != _attribute(file, "content_id"):
                raise ValueError("its header or tokenizer is damaged")
            header = msgspec.json.decode(file["header"][()].tobytes(), type=Header)
            return cls(path.absolute(), content_id(file), header, find_extents(file, header))

    @property
    def spec(self) -> ModelSpec:
        return self.header.spec

    def read_tokenizer(self) -> str:
        with open_model(self.path) as file:
            return str(file["tokenizer"][()], "utf-8")

    def check_local_copy(self) -> None:
        """On another host, the same path may hold nothing or something else."""
        with open_model(self.path) as file:
            if _attribute(file, "content_id") != self.content_id:
                raise UserError(f"{self.path} differs from rank 0's file; copy that one here")


@contextmanager
def open_model(path: Path) -> Iterator[Any]:
    with reading(path, "spmd model (make it again with spmd-repack)", KeyError, RuntimeError):
        path.stat()
        if not path.is_file() or not h5py.is_hdf5(path):
            raise ValueError("it is not an HDF5 file")
        with h5py.File(path, "r", locking=False) as file:
            if _attribute(file, "format") != FORMAT_NAME:
                raise ValueError("it is another program's HDF5 file, or an unfinished repack")
            if (version := file.attrs["format_version"]) != FORMAT_VERSION:
                raise UserError(f"{path} has format version {version}; upgrade spmd to read it")
            yield file


def _attribute(file: Any, name: str) -> str | None:
    value = file.attrs.get(name)
    return value.decode() if isinstance(value, bytes) else None


def content_id(file: Any) -> str:
    digest = xxhash.xxh3_128()
    for name in IDENTITY:
        digest.update(file[name][()])
    return digest.hexdigest()


def find_extents(file: Any, header: Header) -> dict[str, Extent]:
    extents, group = {}, file["tensors"].id
    for tensor in inventory(header.spec):
        dataset = h5py.h5d.open(group, tensor.name.encode())
        offset, size = dataset.get_offset(), prod(header.stored_shape(tensor))
        if offset is None or dataset.get_storage_size() != size:
            raise ValueError(f"{tensor.name} is not stored whole and in one piece")
        extents[tensor.name] = Extent(offset, size)
    return extents


def checksummed_pieces(extents: dict[str, Extent]) -> list[tuple[str, Extent]]:
    return [
        (name, Extent(offset + start, min(CHECKSUM_BYTES, size - start)))
        for name, (offset, size) in extents.items()
        for start in range(0, size, CHECKSUM_BYTES)
    ]
