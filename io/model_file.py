"""Reading the HDF5 model file. docs/file-format.md is its specification."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgspec
import xxhash

from spmd.errors import UserError, reading
from spmd.io.header import Header
from spmd.io.open_file import OpenFile
from spmd.models.spec import ModelSpec

FORMAT_NAME = "spmd-model"
FORMAT_VERSION = 2
# Raise this whenever the same source would be repacked differently, so that caches are renewed.
CONVERTER_VERSION = 2
ALIGNMENT = 4096
CHECKSUM_BYTES = 1 << 20
CHECKSUM_THREADS = 4
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
IDENTITY = ("header", "tokenizer", "checksums")  # the datasets that the content id is a hash of


class Provenance(NamedTuple):
    """Where a file's weights came from. It is no part of the content id."""

    source: str | None = None  # a hub id, or the name of a file or folder
    revision: str | None = None  # the hub's commit
    adapter: str | None = None  # the name and a hash of the LoRA adapter that was merged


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
    tokenizer: Extent
    version: int
    provenance: Provenance

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return ModelFile.read(path).manifest

    @property
    def spec(self) -> ModelSpec:
        return self.header.spec

    def check_quant(self, wanted: str | None) -> None:
        if wanted not in (None, self.header.quant):
            raise UserError(
                f"{self.path} is already {self.header.quant}; "
                f"for --quant {wanted}, give the model that it was made from"
            )

    def read_tokenizer(self) -> str:
        return self.open().read_tokenizer()

    def open(self) -> "ModelFile":
        """Opens the file at `path`, which must hold this model, perhaps at other offsets."""
        model = ModelFile.read(self.path)
        if model.content_id != self.content_id:
            raise UserError(f"{self.path} has been replaced by another model; start again")
        return model

    def open_if_here(self) -> "ModelFile | None":
        """Returns None where the path holds nothing or another model, as it may on another host."""
        with suppress(UserError):
            return self.open()
        return None

    def is_here(self) -> bool:
        return self.open_if_here() is not None


@dataclass(frozen=True)
class ModelFile(Manifest):
    """A model that this process has open. Everything is read through its one descriptor."""

    file: OpenFile
    checksums: list[int] = field(repr=False)  # empty for a shard, which has a journal instead

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        what = "spmd model (make it again with spmd-repack)"
        with reading(path, what, KeyError, RuntimeError, OverflowError):
            opened = OpenFile(path.absolute())
            with _as_hdf5(opened) as file:
                identity = content_id(file)
                if identity != _attribute(file, "content_id"):
                    raise ValueError("its header or tokenizer is damaged")
                version = int(file.attrs["format_version"])
                header = _read_header(file["header"][()].tobytes(), version)
                provenance = Provenance(*(_attribute(file, name) for name in Provenance._fields))
                tokenizer = _extent(file.id, "tokenizer", file["tokenizer"].size)
                extents, sums = find_extents(file, header), file["checksums"][()].tolist()
        manifest = opened.path, identity, header, extents, tokenizer, version, provenance
        return cls(*manifest, opened, sums)

    @property
    def manifest(self) -> Manifest:
        """The plain data, which can be sent to other ranks."""
        return Manifest(**{each.name: getattr(self, each.name) for each in fields(Manifest)})

    def open(self) -> "ModelFile":
        return self

    def read_tokenizer(self) -> str:
        data = os.pread(self.file.descriptor, self.tokenizer.size, self.tokenizer.offset)
        self.file.check()
        return str(data, "utf-8")


@contextmanager
def _as_hdf5(opened: OpenFile) -> Iterator[Any]:
    if not opened.is_regular or os.pread(opened.descriptor, 8, 0) != HDF5_SIGNATURE:
        raise ValueError("it is not an HDF5 file")
    with os.fdopen(opened.descriptor, "rb", 0, closefd=False) as raw, h5py.File(raw, "r") as file:
        if _attribute(file, "format") != FORMAT_NAME:
            raise ValueError("it is another program's HDF5 file, or an unfinished repack")
        if (version := file.attrs["format_version"]) not in (1, FORMAT_VERSION):
            raise UserError(f"{opened.path} has format version {version}; upgrade spmd to read it")
        yield file


def _read_header(data: bytes, version: int) -> Header:
    if version == 1:
        from spmd.io.header_v1 import read_header_v1  # most starts have no use for it

        return read_header_v1(data)
    return msgspec.json.decode(data, type=Header)


def _attribute(file: Any, name: str) -> str | None:
    value = file.attrs.get(name)
    return value.decode(errors="replace") if isinstance(value, bytes) else None


def content_id(file: Any) -> str:
    digest = xxhash.xxh3_128()
    for name in IDENTITY:
        digest.update(file[name][()])
    return digest.hexdigest()


def find_extents(file: Any, header: Header) -> dict[str, Extent]:
    group = file["tensors"].id
    return {
        name: _extent(group, name, prod(shape))
        for tensor in header.tensors
        for name, shape in header.datasets(tensor).items()
    }


def _extent(group: Any, name: str, size: int) -> Extent:
    dataset = h5py.h5d.open(group, name.encode())
    if dataset.get_offset() is None or dataset.get_storage_size() != size:
        raise ValueError(f"{name} is not stored whole and in one piece")
    return Extent(dataset.get_offset(), size)


def checksummed_pieces(extents: dict[str, Extent]) -> list[tuple[str, Extent]]:
    return [
        (name, Extent(offset + start, min(CHECKSUM_BYTES, size - start)))
        for name, (offset, size) in extents.items()
        for start in range(0, size, CHECKSUM_BYTES)
    ]


def checksum(descriptor: int, piece: Extent) -> int:
    return xxhash.xxh3_64_intdigest(os.pread(descriptor, piece.size, piece.offset))


def checksums(descriptor: int, extents: dict[str, Extent]) -> list[int]:
    pieces = [piece for _, piece in checksummed_pieces(extents)]
    with ThreadPoolExecutor(CHECKSUM_THREADS) as pool:
        return list(pool.map(partial(checksum, descriptor), pieces))


def verify(path: Path) -> None:
    model = ModelFile.read(path)
    sums = zip(model.checksums, checksums(model.file.descriptor, model.extents), strict=True)
    pieces = zip(checksummed_pieces(model.extents), sums, strict=True)
    damaged = [name for (name, _), (stored, found) in pieces if stored != found]
    if damaged:
        names = ", ".join(list(dict.fromkeys(damaged))[:5])
        raise UserError(
            f"{path} is damaged in {len(damaged)} places ({names}); copy or repack it again"
        )
