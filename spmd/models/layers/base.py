"""What every kind of layer provides."""

from collections.abc import Iterator

from spmd.kernels.ops import Buffer
from spmd.models.builder import Builder
from spmd.models.tensors import Tensor
from spmd.record import Record


class CacheGroup(Record, frozen=True):
    """The kind of KV cache that a layer keeps. Layers with equal groups share page tables."""

    window: int | None = None  # how many positions it keeps, if not all


class Layer(Record, frozen=True):
    """A function from the hidden size to the hidden size, such as attention or an MLP."""

    def tensors(self, hidden: int) -> Iterator[Tensor]:
        """In the order in which `forward` reads them."""
        raise NotImplementedError

    def forward(self, b: Builder, x: Buffer) -> Buffer:
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    @property
    def cache_group(self) -> CacheGroup | None:
        return None

    @property
    def is_recurrent(self) -> bool:
        """Whether it keeps a state of fixed size, which cannot be cut back to an earlier token."""
        return False
