"""Writing a model file from a source, a few rows at a time on every core."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from math import prod
from pathlib import Path

import h5py
import msgspec
import numpy as np
import xxhash
from filelock import FileLock
from tqdm import tqdm

from spmd.io import model_file
from spmd.io.errors import UserError
from spmd.io.model_file import Extent, Header
from spmd.io.sources.source import Source
from spmd.io.spec import round_up
from spmd.io.tensors import Tensor, inventory
from spmd.kernels.formats import FORMATS, LANES, Bytes, Floats, Matrix
from spmd.kernels.quantize import encode

CHUNK_WEIGHTS = 1 << 19  # in one thread's hands at a time


def repack(source: Source, path: Path, quant: str) -> None:
    """Writes `path`, which appears only once it is whole."""
    tensors = inventory(source.spec)
    formats = {tensor.name: quant for tensor in tensors if tensor.columns}
    header = Header(source.spec, source.text, quant, formats)
    try:
        with _replacing(path) as partial:
            extents = _lay_out(partial, header, source.tokenizer_json)
            _seal(partial, _write_tensors(partial, source, header, extents))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    # One fixed name, so that the next run takes over what a killed one left behind.
    partial, lock = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "lock"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def _lay_out(path: Path, header: Header, tokenizer_json: str) -> dict[str, Extent]:
    """Makes every dataset, so that threads can then fill them with plain writes."""
    allocate_now = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    allocate_now.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    aligned = dict.fromkeys(("alignment_threshold", "alignment_interval"), model_file.ALIGNMENT)
    with h5py.File(path, "w", libver="v110", locking=False, **aligned) as file:
        file["header"] = np.frombuffer(msgspec.json.encode(header), np.uint8)
        file["tokenizer"] = np.frombuffer(tokenizer_json.encode(), np.uint8)
        group = file.create_group("tensors")
        for tensor in inventory(header.spec):
            shape = header.stored_shape(tensor) if tensor.columns else (tensor.rows.length,)
            kind = "u1" if tensor.columns else "<f4"
            group.create_dataset(tensor.name, shape, kind, dcpl=allocate_now, fill_time="never")
        return model_file.find_extents(file, header)


def _write_tensors(
    path: Path, source: Source, header: Header, extents: dict[str, Extent]
) -> list[int]:
    def write(tensor: Tensor, rows: range) -> int:
        weights, (offset, size) = _padded_rows(source, tensor, rows), extents[tensor.name]
        try:
            panels = _encode(weights, tensor, header)
        except FloatingPointError:
            problem = (
                f"{tensor.name} has values that {header.quant} cannot hold (NaN, or too large)"
            )
            raise UserError(f"{source.path}: {problem}") from None
        panel_bytes = size // len(panels)
        start = offset + panel_bytes * rows.start // tensor.rows.length
        for index, panel in enumerate(panels):
            if os.pwrite(file.fileno(), panel, start + index * panel_bytes) < panel.nbytes:
                raise OSError("the disk is full")
        return panels.nbytes

    def checksum(piece: tuple[str, Extent]) -> int:
        return xxhash.xxh3_64_intdigest(os.pread(file.fileno(), piece[1].size, piece[1].offset))

    total = sum(extent.size for extent in extents.values())
    label = f"Repacking to {header.quant}"
    with (
        path.open("r+b") as file,
        tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=0.5) as progress,
        ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 64)) as pool,
    ):
        for tensor in inventory(header.spec):
            chunks = _chunks(tensor)
            for written in pool.map(write, [tensor] * len(chunks), chunks):
                progress.update(written)
        return list(pool.map(checksum, model_file.checksummed_pieces(extents)))


def _chunks(tensor: Tensor) -> list[range]:
    rows = range(tensor.rows.length)
    step = round_up(1 + CHUNK_WEIGHTS // prod(tensor.source_shape[1:]), LANES)
    return [rows[start : start + step] for start in rows[::step]]


def _padded_rows(source: Source, tensor: Tensor, rows: range) -> Floats:
    places = tensor.rows.places()
    first, last = np.searchsorted(places, [rows.start, rows.stop]).tolist()
    shape = (len(rows), tensor.columns.length) if tensor.columns else (len(rows),)
    if first == last:
        return np.zeros(shape, np.float32)
    weights = source.read(tensor, slice(first, last))
    if weights.shape == shape:
        return weights
    padded = np.zeros(shape, np.float32)
    columns = [tensor.columns.places()] if tensor.columns else []
    padded[np.ix_(places[first:last] - rows.start, *columns)] = weights
    return padded


def _encode(weights: Floats, tensor: Tensor, header: Header) -> Floats | Bytes:
    """An array with an entry for each panel."""
    if not np.isfinite(weights).all():
        raise FloatingPointError
    if tensor.columns is None:
        return weights[None]
    format = FORMATS[header.formats[tensor.name]]
    return Matrix.from_strips(format, encode(weights, format), tensor.columns.units).data


def _seal(path: Path, checksums: list[int]) -> None:
    with h5py.File(path, "r+", libver="v110", locking=False) as file:
        file["checksums"] = np.array(checksums, "<u8")
        attributes = {
            "content_id": model_file.content_id(file),
            "writer": f"spmd {version('spmd')}",
            "format": model_file.FORMAT_NAME,
        }
        file.attrs["format_version"] = model_file.FORMAT_VERSION
        # Fixed-length strings lie in the object header, which HDF5 protects with a checksum.
        file.attrs.update({name: np.bytes_(text) for name, text in attributes.items()})
