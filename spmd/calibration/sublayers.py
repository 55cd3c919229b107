"""Running a source one sublayer at a time, so that the model need not fit in memory."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from msgspec import structs

from spmd.calibration.inputs import Inputs
from spmd.errors import UserError
from spmd.io.header import Header
from spmd.io.mixes import formats_for
from spmd.io.repack import convert, thread_count
from spmd.io.rounding import Job, plain_jobs
from spmd.io.sources.source import Source
from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment, Weights, pages_for
from spmd.kernels.cpu.backend import CpuBackend
from spmd.kernels.formats import LANES, Floats, Matrix
from spmd.kernels.quantize import Quantizer
from spmd.kernels.runtime.pool import allocate
from spmd.models.layers.mtp import previous_hidden
from spmd.models.spec import EMBEDDING
from spmd.models.tensors import Sensitivity, Tensor
from spmd.parallel.builder import sublayer_ops
from spmd.parallel.shard import Shard

TABLES = "embedding", "output"  # of which only the rows of the text's tokens are read
FIRST_TOKEN_SCALE = 6  # of the errors in a window of one token; see `text._first_tokens`
MAX_ACTIVATION = 1e15  # whose squares still add up in f32


def working_header(source: Source) -> Header:
    """Calibration runs in q8_0, which is near enough to the source and much faster."""
    return Header.new(source.spec, source.text.spec, "q8_0", formats_for(source.spec, "q8_0"))


def read_rows(source: Source, table: str, tokens: Sequence[int]) -> Floats:
    (selected,) = source.tensors[table]
    return selected.take(np.array(tokens)).read(range(len(tokens)))


def embed(source: Source, tokens: Sequence[int]) -> Floats:
    return read_rows(source, "embedding", tokens) * np.float32(source.spec.embedding.scale)


class LoadedSublayer:
    """The embedding starts from rows that are looked up already. The LM head ends at its norm."""

    def __init__(self, source: Source, quantizer: Quantizer, header: Header, index: int) -> None:
        self._source, self._quantizer, self._header = source, quantizer, header
        self._residual = self._result = ops.Buffer("residual", header.spec.hidden)
        own = sublayer_ops(replace(Shard.whole(header), feeds_mtp=True), index)
        if index == EMBEDDING:
            own = own[1:]
        elif index == header.spec.sublayer_count - 1:
            norm = own[0]
            assert isinstance(norm, ops.AddNorm)
            own, self._result = [norm], norm.out
        tensors = [each for each in header.sublayer_tensors(index) if each.role not in TABLES]
        self.matrices = {
            each.name: each
            for each in tensors
            if each.columns and each.sensitivity is not Sensitivity.UNQUANTIZED
        }
        self._ops, self._weights = own, self.load(plain_jobs(source, tensors))

    def load(self, jobs: Iterable[Job], format: str | None = None) -> Weights:
        """Converts some of its tensors in memory, the matrices into `format` if one is given."""
        header, memory = self._header, _Memory()
        if format:
            header = structs.replace(header, formats=dict.fromkeys(self.matrices, format))
        sum(convert(self._source, header, self._quantizer, memory, jobs))
        return memory.weights

    def gather(self, windows: list[Floats], previous: Sequence[Floats] = ()) -> Inputs:
        """As `advance`, and returns what the matrices were multiplied by."""
        inputs = Inputs(self._ops, self.matrices)
        self.advance(windows, inputs=inputs, previous=previous)
        return inputs

    def advance(
        self,
        windows: list[Floats],
        changed: Weights | None = None,
        inputs: Inputs | None = None,
        previous: Sequence[Floats] = (),
    ) -> list[Floats]:
        """Replaces each window's residual stream by the sublayer's result, and returns the list.

        `changed` are used in place of some weights. An MTP head takes `previous` hidden states.
        """
        if not self._ops:
            return windows
        rows, groups = max(map(len, windows)), len(self._header.spec.cache_groups)
        capacity = Capacity(rows, (pages_for(rows),) * groups, 1, rows)
        program = ops.Program(tuple(inputs.ops if inputs else self._ops), self._result)
        backend = CpuBackend(self._quantizer.compiler, thread_count())
        weights, pages = {**self._weights, **(changed or {})}, [range(pages_for(rows))] * groups
        with closing(backend.bind(program, weights, capacity)) as executable:
            for index, residual in enumerate(windows):
                executable.write(self._residual, residual)
                if previous:
                    executable.write(previous_hidden(self._residual.width), previous[index])
                windows[index] = executable.run([Segment([0] * len(residual), 0, pages, 0)]).copy()
                if not (np.abs(windows[index]) < MAX_ACTIVATION).all():
                    raise UserError("the model's activations overflow on the calibration text")
                if inputs:
                    inputs.record(executable, FIRST_TOKEN_SCALE if len(residual) == 1 else 1)
        return windows


class _Memory:
    """Takes the place of a model file's `Writer`."""

    def __init__(self) -> None:
        self.weights: dict[str, Matrix | Floats] = {}

    def write_vector(self, tensor: Tensor, values: Floats) -> None:
        self.weights[tensor.name] = values

    def write_rows(self, tensor: Tensor, expert: int, first_row: int, matrix: Matrix) -> None:
        if tensor.name not in self.weights:
            strips, supers = tensor.stacked * tensor.rows.length // LANES, matrix.supers
            data = allocate((len(matrix.data), strips, matrix.data.shape[2]), np.uint8)
            if supers is not None:
                supers = allocate((strips, *supers.shape[1:]), np.uint8)
            # If another thread has come first, its matrix stays.
            self.weights.setdefault(tensor.name, Matrix(matrix.format, data, supers))
        whole = self.weights[tensor.name]
        assert isinstance(whole, Matrix)
        rows = range(first_row, first_row + matrix.rows, LANES)
        places = [tensor.stored_row(expert, row) // LANES for row in rows]
        whole.data[:, places] = matrix.data
        if whole.supers is not None and matrix.supers is not None:
            whole.supers[places] = matrix.supers
