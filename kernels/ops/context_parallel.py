"""Attention over a KV cache whose pages are dealt out among ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from spmd.kernels.formats import BLOCK
from spmd.kernels.ops.buffers import Buffer

# A head's log-sum-exp fills a block of the wire, whose largest value is never rounded.
LSE_WIDTH = BLOCK


class CacheShard(NamedTuple):
    """Of every `period` pages of a sequence, a rank holds those that are `held`.

    The id of a sequence's page n must equal n modulo `period`. What belongs in other ranks' pages
    is written to local page 0, which nothing reads.
    """

    period: int = 1
    held: range = range(1)

    @property
    def is_split(self) -> bool:
        return len(self.held) < self.period

    @property
    def fraction(self) -> float:
        return len(self.held) / self.period

    def local_pages(self, pool: int) -> int:
        """Returns how many pages the rank has memory for, if the pool has so many."""
        return -(-pool // self.period) * len(self.held) + self.is_split


ALL_PAGES = CacheShard()


@dataclass(frozen=True)
class MergeAttention:
    """Merges the results of attention over different pages, in order, by their log-sum-exps.

    A row of `x` is [rank, head, result and log-sum-exp].
    """

    x: Buffer
    head_width: int
    out: Buffer
    sinks: str | None = None  # as in `Attend`

    @property
    def heads(self) -> int:
        return self.out.width // self.head_width

    @property
    def ranks(self) -> int:
        return self.x.width // (self.heads * (self.head_width + LSE_WIDTH))
