"""The KV cache, and attention over it."""

from dataclasses import dataclass

from spmd.kernels.ops.buffers import Buffer
from spmd.kernels.ops.context_parallel import ALL_PAGES, CacheShard, MergeAttention


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values on this rank: f16, or int8 with a scale for each head's.

    A latent cache has one head. Its key is the part that rope turns, and its value is the latent,
    which queries score too: a query has a part for the key, and then one for the latent.
    """

    layer: int
    heads: int
    head_width: int
    is_quantized: bool = False
    window: int | None = None  # how many positions a row sees, its own included
    group: int = 0  # which of a segment's page tables it uses
    shard: CacheShard = ALL_PAGES
    latent_width: int = 0

    @property
    def value_width(self) -> int:
        return self.latent_width or self.head_width

    @property
    def query_width(self) -> int:
        """Of a head, in `Attend`."""
        return self.head_width + self.latent_width

    @property
    def bytes_per_token(self) -> int:
        width = self.head_width + self.value_width
        return self.heads * (width + 8 if self.is_quantized else 2 * width)


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each query head and each key head."""

    queries: str
    keys: str | None  # None if there are no keys
    size: int  # of a head without its padding
    epsilon: float
    norms_values: bool = False  # whether value heads get it too, with no weights


@dataclass(frozen=True)
class Rope:
    """Rotates each head's pairs (i, i + head_width / 2) by its position.

    Queries at a position p are also scaled by 1 + query_beta * log(1 + p // query_period).
    """

    frequencies: tuple[float, ...]  # radians per position
    gain: float = 1.0  # of the pairs that turn
    query_beta: float = 0.0
    query_period: int = 1


@dataclass(frozen=True)
class RopeStore:
    """Adds biases, normalises heads, rotates them by position, and caches keys and values.

    Without biases, `values` may be the same buffer as `keys`. With a latent cache, `queries` are
    only the parts that turn, and there are neither biases nor norms.
    """

    queries: Buffer
    keys: Buffer | None  # None, like the values, if an earlier layer has filled the cache
    values: Buffer | None
    cache: Cache
    rope: Rope
    biases: tuple[str, ...] | None = None  # of the queries, keys and values
    head_norm: HeadNorm | None = None


@dataclass(frozen=True)
class Attend:
    """Causal attention. Query head h reads the cache's head (h + head_offset) // group.

    If the cache is split, it sees only this rank's pages, and gives its log-sum-exp after each
    head's result.
    """

    queries: Buffer
    cache: Cache
    group: int
    head_offset: int
    scale: float
    out: Buffer
    sinks: str | None = None  # for each head, one more score in its softmax, whose value is zero


AttentionOp = RopeStore | Attend | MergeAttention
