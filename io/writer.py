"""Writing a model file: its datasets are laid out, filled in any order, and then checksummed."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import msgspec
import numpy as np
import xxhash

from spmd.errors import DownloadError, UserError
from spmd.io import model_file
from spmd.io.header import SUPERS, Header
from spmd.io.model_file import Extent, Provenance
from spmd.kernels.formats import LANES, Bytes, Floats, Matrix
from spmd.kernels.runtime.caching import as_entry, locked, read_entry
from spmd.models.tensors import Tensor


class _Journal:
    """How many tensors of a partial file are on the disk, and what they were made from."""

    def __init__(self, partial: Path, key: str | None) -> None:
        self._path, self._key = partial.with_suffix(".journal"), key
        known, _, count = (read_entry(self._path) or b"").decode().partition(" ")
        self.done = int(count) if known == key and partial.exists() else 0

    def record(self, descriptor: int, done: int) -> None:
        if self._key:
            os.fdatasync(descriptor)
            # It is rewritten in place, since a kill would leave a temporary file behind.
            with self._path.open("r+b" if self.done else "wb") as file:
                file.write(as_entry(f"{self._key} {done:12}".encode()))
            self.done = done

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self.done = 0


class Writer:
    """Fills a file's datasets. Threads may share one."""

    def __init__(
        self, descriptor: int, extents: dict[str, Extent], journal: _Journal, room: int
    ) -> None:
        self._descriptor, self._extents, self._journal = descriptor, extents, journal
        self.resumed = journal.done  # how many tensors an interrupted run has written
        self.room = room  # the bytes that will still be free once the file is whole

    def record(self, done: int) -> None:
        """Lets a later run go on after the first so many tensors."""
        self._journal.record(self._descriptor, done)

    def write_vector(self, tensor: Tensor, values: Floats) -> None:
        self._write(values.view(np.uint8), self._extents[tensor.name].offset)

    def write_rows(self, tensor: Tensor, expert: int, first_row: int, matrix: Matrix) -> None:
        """`matrix` is whole runs of an expert's rows (`Tensor.run_rows`), or lies within one."""
        assert tensor.columns
        planes = {tensor.name: matrix.data}  # each as [panels, strips, bytes]
        if matrix.supers is not None and tensor.is_row_parallel:
            planes[tensor.name + SUPERS] = matrix.supers.swapaxes(0, 1).copy()
        elif matrix.supers is not None:
            planes[tensor.name + SUPERS] = matrix.supers.reshape(1, len(matrix.supers), -1)
        for name, panels in planes.items():
            offset, size = self._extents[name]
            for row in range(0, matrix.rows, tensor.run_rows):
                start = tensor.stored_row(expert, first_row + row) // LANES * panels.shape[2]
                run = panels[:, row // LANES : (row + tensor.run_rows) // LANES]
                for index, panel in enumerate(run):
                    self._write(panel, offset + index * size // len(panels) + start)

    def _write(self, data: Bytes, offset: int) -> None:
        if os.pwrite(self._descriptor, data.data, offset) < data.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def writing(
    path: Path, header: Header, tokenizer_json: str, provenance: Provenance, inputs: object = None
) -> Iterator[Writer]:
    """`path` appears only once it is whole.

    If `inputs` tells what else the weights depend on, an interrupted file is kept, and a later
    run with the same arguments goes on with it.
    """
    partial = _partial(path)
    identity = msgspec.json.encode([header, tokenizer_json, provenance, repr(inputs)])
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path):
        journal = _Journal(partial, xxhash.xxh3_128_hexdigest(identity) if inputs else None)
        try:
            if not (extents := _reopen(partial, header) if journal.done else None):
                journal.clear()
                extents = _lay_out(partial, header, tokenizer_json)
            with partial.open("r+b") as file:
                yield Writer(file.fileno(), extents, journal, _room_after(partial))
                checksums = model_file.checksums(file.fileno(), extents)
                journal.clear()  # a file that is half sealed cannot be sealed again
                _seal(partial, checksums, provenance)
                os.fsync(file.fileno())
            partial.replace(path)
        except UserError as error:
            if not isinstance(error, DownloadError):  # the next run would fail in the same way
                journal.clear()
            raise
        finally:
            if not journal.done:
                partial.unlink(missing_ok=True)


def room_beside(path: Path, header: Header) -> int:
    """Returns the bytes that writing `path` would leave free, or fails as writing would."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
    return _room_left(path.parent, header.bytes_by_format().total())


def discard_unfinished(path: Path) -> None:
    """Removes what an interrupted run has left of `path`, unless one is writing it now."""
    with suppress(OSError), locked(path, wait=False):
        _Journal(_partial(path), None).clear()
        _partial(path).unlink()


def _partial(path: Path) -> Path:
    """One fixed name, so that the next run takes over what a killed one left behind."""
    return path.with_name(f".{path.name}.partial")


def _reopen(path: Path, header: Header) -> dict[str, Extent] | None:
    with suppress(OSError, KeyError, ValueError), h5py.File(path, "r", locking=False) as file:
        return model_file.find_extents(file, header)
    return None


def _room_after(path: Path) -> int:
    """A file that has been laid out is sparse: its blocks are allotted as they are written."""
    status = path.stat()
    return _room_left(path, max(status.st_size - status.st_blocks * 512, 0))


def _room_left(path: Path, needed: int) -> int:
    free = shutil.disk_usage(path).free
    if (room := free - needed) < 0:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {free // 10**6} MB are free")
    return room


class _DeferringFile:
    """Keeps a failed write's error for later. HDF5 would lose it, and then crash at exit."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: Any) -> int:
        rest = view = memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self.error = error
        return view.nbytes

    def truncate(self, size: int) -> None:
        try:
            self._file.truncate(size)
        except OSError as error:
            self.error = error


@contextmanager
def _hdf5(path: Path, mode: str, **options: int) -> Iterator[Any]:
    with path.open("w+b" if mode == "w" else "r+b", 0) as opened:
        raw = _DeferringFile(opened)
        try:
            with h5py.File(raw, mode, libver="v110", **options) as file:
                yield file
        finally:
            if raw.error:
                raise OSError(raw.error.errno, raw.error.strerror)


def _lay_out(path: Path, header: Header, tokenizer_json: str) -> dict[str, Extent]:
    """Makes every dataset, so that threads can then fill them with plain writes."""
    allocate_now = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    allocate_now.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    aligned = dict.fromkeys(("alignment_threshold", "alignment_interval"), model_file.ALIGNMENT)
    with _hdf5(path, "w", **aligned) as file:
        file["header"] = np.frombuffer(msgspec.json.encode(header), np.uint8)
        file["tokenizer"] = np.frombuffer(tokenizer_json.encode(), np.uint8)
        group = file.create_group("tensors")
        for tensor in header.tensors:
            for name, shape in header.datasets(tensor).items():
                shape, kind = (shape, "u1") if tensor.columns else ((tensor.rows.length,), "<f4")
                group.create_dataset(name, shape, kind, dcpl=allocate_now, fill_time="never")
        return model_file.find_extents(file, header)


def _seal(path: Path, checksums: list[int], provenance: Provenance) -> None:
    with _hdf5(path, "r+") as file:
        file["checksums"] = np.array(checksums, "<u8")
        attributes = {
            "content_id": model_file.content_id(file),
            "writer": f"spmd {version('spmd')}",
            **{name: text for name, text in provenance._asdict().items() if text},
            "format": model_file.FORMAT_NAME,
        }
        file.attrs["format_version"] = model_file.FORMAT_VERSION
        # Fixed-length strings lie in the object header, which HDF5 protects with a checksum.
        file.attrs.update({name: np.bytes_(os.fsencode(text)) for name, text in attributes.items()})
