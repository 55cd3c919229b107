"""`--imatrix`: llama.cpp's importance matrix, which has the mean square of each matrix's inputs.

It holds no correlations, so it can weigh the columns but cannot give error feedback.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from spmd.errors import UserError, about
from spmd.io.header import Header
from spmd.io.mixes import with_tables
from spmd.io.rounding import Job, plain_jobs
from spmd.io.sources.imatrix import Entry, read_imatrix
from spmd.io.sources.source import Source
from spmd.kernels.formats import Floats
from spmd.kernels.quantize import Quantizer
from spmd.models.selections import Indexes
from spmd.models.tensors import Sensitivity, Tensor

log = logging.getLogger(__name__)

PRIOR_ROWS = 8  # an expert's own rows are averaged with so many of its layer's
FLOOR = 0.02  # of the median, so that a column that the text left at zero is not thrown away


class ImatrixRounding:
    def __init__(self, source: Source, path: Path, digest: str) -> None:
        self._source, self.key, entries = source, digest, read_imatrix(path)
        self._importances: dict[str, Floats] = {}
        names = source.family.gguf_names() if source.family else {}
        matrices = [each for each in source.spec.tensors() if each.columns]
        with about(path, "importance matrix"):
            for tensor in matrices:
                for name in names.get(tensor.role, ()):
                    entry = entries.get(name.pattern.format(layer=tensor.layer, expert=0))
                    if entry and not name.is_transposed_by_head:
                        self._importances[tensor.name] = _importance(tensor, entry, name.columns)
            # llama.cpp records neither table by default, and no MTP head.
            layers = range(len(source.spec.layers))
            wanted = [
                each.name
                for each in matrices
                if each.layer in layers and each.sensitivity is not Sensitivity.UNQUANTIZED
            ]
            missing = [name for name in wanted if name not in self._importances]
            if 2 * len(missing) > len(wanted):
                raise UserError(f"it has nothing for {missing[0]}; it must be this model's")
            blocks = (re.match(r"blk\.(\d{1,9})\.", name) for name in entries)
            # The block after the last may be an MTP head that the source has left out.
            if (last := max((int(each[1]) for each in blocks if each), default=0)) > len(layers):
                raise UserError(f"it has {last + 1} layers; it must be this model's")
        if missing:
            log.warning("%s lacks %d matrices, such as %s.", path.name, len(missing), missing[0])

    def formats(self, header: Header, quantizer: Quantizer) -> dict[str, str]:
        return with_tables(header.formats)

    def jobs(self, quantizer: Quantizer, tensors: Iterable[Tensor]) -> Iterator[Job]:
        for job in plain_jobs(self._source, tensors):
            found = self._importances.get(job.tensor.name)
            yield job if found is None else job._replace(weighting=found[job.expert])


def _importance(tensor: Tensor, entry: Entry, order: Indexes | None) -> Floats:
    """Returns [experts, columns], with our order and padding."""
    assert tensor.columns
    shape = tensor.stacked, tensor.columns.source_length
    if not tensor.experts and entry.sums.size == tensor.rows.parts * shape[1]:  # one for each head
        entry = Entry(entry.sums.reshape(-1, shape[1]).sum(0), entry.counts.sum(keepdims=True))
    if entry.sums.size != shape[0] * shape[1] or entry.counts.size not in (1, shape[0]):
        raise UserError(f"its entry for {tensor.name} has another size; it must be this model's")
    sums = entry.sums.reshape(shape).astype(np.float64)
    counts = entry.counts.reshape(-1, 1) * sums.any(1, keepdims=True)
    if not sums.any():
        return np.ones((shape[0], tensor.columns.length), np.float32)
    # Experts read the same channels of the residual stream, but each has its own inner ones.
    prior: Any = sums.sum(0) / np.maximum(counts.sum(), 1)
    prior = prior.mean() if tensor.is_row_parallel and tensor.experts else prior
    means = (sums + PRIOR_ROWS * prior) / (counts + PRIOR_ROWS)
    relative = (means / np.median(means[means > 0])).clip(0, 1e8).astype(np.float32)
    padded = tensor.columns.pad_columns(relative if order is None else relative.take(order, 1))
    return padded + np.float32(FLOOR)
