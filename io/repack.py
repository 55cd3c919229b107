"""Converting a source into a model file, a few rows at a time on every core."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from tqdm import tqdm

from spmd.errors import UserError
from spmd.io.cache_folder import cache_folder
from spmd.io.header import Header
from spmd.io.mixes import check_calibration, choose_formats, count_weights
from spmd.io.model_file import CONVERTER_VERSION
from spmd.io.rounding import Job, Rounding, plain_jobs
from spmd.io.sources.download import download_whole, downloading
from spmd.io.sources.exact import exact_format, read_codes
from spmd.io.sources.source import Source
from spmd.io.writer import room_beside, writing
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import LANES, Codes, Floats, IntegerFormat, Matrix
from spmd.kernels.quantize import Quantizer, Weighting
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.caching import CacheError
from spmd.kernels.runtime.compiler import Compiler
from spmd.models.tensors import Tensor, round_up

log = logging.getLogger(__name__)

CHUNK_WEIGHTS = 1 << 19  # that one thread converts at a time
MAX_THREADS = 48  # which bounds the memory in use


class Sink(Protocol):
    """Where converted weights go, such as a `Writer`."""

    def write_vector(self, tensor: Tensor, values: Floats) -> None: ...

    def write_rows(self, tensor: Tensor, expert: int, first_row: int, matrix: Matrix) -> None: ...


class Chunk(NamedTuple):
    tensor: Tensor
    expert: int
    rows: range  # counting the padding
    weighting: Weighting

    def source_rows(self) -> range:
        return range(*map(self.tensor.rows.values_before, (self.rows.start, self.rows.stop)))

    def pad_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        if len(values) == len(self.rows):
            return values
        padded = np.zeros((len(self.rows), *values.shape[1:]), values.dtype)
        padded[self.tensor.rows.places()[self.source_rows()] - self.rows.start] = values
        return padded


def repack(
    source: Source,
    path: Path,
    quant: str | None = None,
    rounding: Rounding | None = None,
    check: Callable[[Header], None] | None = None,
) -> None:
    """Writes `path`, which appears only once it is whole. `check` may refuse it beforehand."""
    choice = choose_formats(source, quant, bool(rounding))
    check_calibration(source.path.name, choice, bool(rounding))
    header = Header.new(source.spec, source.text.spec, *choice)
    if check:
        check(header)
    tensors, text = source.spec.tensors(), source.text.tokenizer_json
    try:
        quantizer = Quantizer(Compiler(isa.available()[0], cache_folder("kernels")))
        if rounding and not rounding.key:  # its first pass takes too long to be refused after
            download_whole(source, path.parent, room_beside(path, header))
        if rounding:
            header = structs.replace(header, formats=rounding.formats(header, quantizer))
        with (
            writing(path, header, text, source.provenance, _inputs(source, rounding)) as writer,
            downloading(source, path.parent, writer.room, writer.resumed),
            _progress(source, header, writer.resumed) as progress,
        ):

            def write(own: list[Tensor]) -> None:
                jobs = rounding.jobs(quantizer, own) if rounding else plain_jobs(source, own)
                for weights in convert(source, header, quantizer, writer, jobs):
                    progress.update(weights)

            if rounding and not rounding.key:
                write(tensors)
                return
            for index, tensor in list(enumerate(tensors))[writer.resumed :]:
                if index and tensor.layer != tensors[index - 1].layer:
                    writer.record(index)
                write([tensor])
            writer.record(len(tensors))
    except CacheError as error:
        raise UserError(str(error)) from error
    except OSError as error:
        cause, fix = error.strerror or error, "choose a writable folder with room"
        if path.parent == cache_folder("models"):
            fix = "set SPMD_CACHE to a writable folder with room, or see spmd.doctor --list-cache"
        size = header.bytes_by_format().total() // 10**6 + 1
        raise UserError(f"cannot write {path}, of {size} MB ({cause}); {fix}") from error


def _inputs(source: Source, rounding: Rounding | None) -> object:
    """What the weights depend on besides the header. Only a commit is sure not to change."""
    if not source.provenance.revision or (rounding and not rounding.key):
        return None
    return version("spmd"), CONVERTER_VERSION, rounding and rounding.key


def _progress(source: Source, header: Header, resumed: int) -> "tqdm[Any]":
    label, total = f"Repacking ({header.quant})", count_weights(source.spec)
    done = sum(each.stacked * prod(each.source_shape) for each in source.spec.tensors()[:resumed])
    if resumed:
        log.info("Going on with an interrupted repack, from %d%%.", 100 * done // total)
    return tqdm(desc=label, total=total, initial=done, unit=" weights", unit_scale=True, delay=0.5)


def thread_count() -> int:
    return min(len(os.sched_getaffinity(0)), MAX_THREADS)


def convert(
    source: Source, header: Header, quantizer: Quantizer, writer: Sink, jobs: Iterable[Job]
) -> Iterator[int]:
    """Yields how many weights each chunk had. It takes jobs only as threads come free."""
    pending: deque[Future[int]] = deque()
    layer, threads = None, thread_count()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in (each for job in jobs for each in _chunks(job)):
            # A download may hold only the layer that was read last.
            while len(pending) > (2 * threads if chunk.tensor.layer == layer else 0):
                yield pending.popleft().result()
            pending.append(pool.submit(_convert, source, header, quantizer, writer, chunk))
            layer = chunk.tensor.layer
        yield from (each.result() for each in pending)


def _chunks(job: Job) -> Iterator[Chunk]:
    tensor, rows = job.tensor, range(job.tensor.rows.length)
    width = tensor.columns.length if tensor.columns else 0
    unit = tensor.run_rows if tensor.run_rows < len(rows) else LANES
    step = round_up(CHUNK_WEIGHTS // width + 1, unit) if width else len(rows)
    for start in rows[::step]:
        yield Chunk(tensor, job.expert, rows[start : start + step], job.weighting)


def _convert(
    source: Source, header: Header, quantizer: Quantizer, writer: Sink, chunk: Chunk
) -> int:
    """Returns how many of the source's weights it has done."""
    tensor, rows = chunk.tensor, chunk.source_rows()
    if not rows:  # all padding, and the file starts as zeros
        return 0
    selected = source.tensors[tensor.name][chunk.expert]
    format = FORMATS[header.formats.get(tensor.name, "f32")]
    try:
        if tensor.columns is None:
            writer.write_vector(tensor, chunk.pad_rows(_finite(selected.read(rows))))
            return len(rows)
        if isinstance(format, IntegerFormat) and exact_format(selected) == format:
            codes, factors, supers = read_codes(selected, rows, format)
            supers = None if supers is None else chunk.pad_rows(_finite(supers))
            content = Codes(chunk.pad_rows(codes), chunk.pad_rows(_finite(factors)), supers)
            matrix = Matrix.pack(format, content, tensor.columns.units)
        else:
            weights = chunk.pad_rows(tensor.columns.pad_columns(_finite(selected.read(rows))))
            matrix = quantizer.encode(weights, format, tensor.columns.units, chunk.weighting)
    except FloatingPointError:
        problem = f"{tensor.name} has values that {format.name} cannot hold (NaN, or too large)"
        raise UserError(f"{selected.stored.path}: {problem}") from None
    writer.write_rows(tensor, chunk.expert, chunk.rows.start, matrix)
    return len(rows) * tensor.columns.source_length


def _finite(values: NDArray[Any]) -> NDArray[Any]:
    if not np.isfinite(values).all():
        raise FloatingPointError
    return values
