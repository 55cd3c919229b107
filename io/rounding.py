"""What a repack asks of a calibration: each matrix's format, and what its errors cost."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from spmd.io.header import Header
from spmd.io.mixes import column_importance
from spmd.io.sources.source import Source
from spmd.kernels.quantize import Quantizer, Weighting
from spmd.models.tensors import Tensor


class Job(NamedTuple):
    """A vector or a matrix to convert, or one expert of a stack."""

    tensor: Tensor
    expert: int
    weighting: Weighting


class Rounding(Protocol):
    @property
    def key(self) -> str | None:
        """What the weights depend on, if tensors can be converted one by one.

        Without a key it reads the whole source twice, and an interrupted run starts again.
        """

    def formats(self, header: Header, quantizer: Quantizer) -> dict[str, str]:
        """Returns formats that take no more bytes than the header's. It is called first."""

    def jobs(self, quantizer: Quantizer, tensors: Iterable[Tensor]) -> Iterator[Job]:
        """Without a `key`, these must be all of the model's tensors."""


def plain_jobs(source: Source, tensors: Iterable[Tensor]) -> Iterator[Job]:
    """Without calibration."""
    for tensor in tensors:
        importance = column_importance(source, tensor)
        yield from (Job(tensor, expert, importance) for expert in range(tensor.stacked))
