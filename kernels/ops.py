"""A Program: one rank's forward pass, as a flat list of ops over named buffers."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from spmd.kernels.formats import LANES

Activation = Literal["silu", "gelu_tanh"]
# gelu_tanh(x) = x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
L2_EPSILON = 1e-6  # added to the squared length of the delta rule's queries and keys
MIN_DECAY = 1e-20  # a smaller one counts as zero, since subnormal numbers are slow


class Rows(IntEnum):
    """Which of a step's rows a buffer holds."""

    TOKENS = 0  # all of them
    OUTPUTS = 1  # those whose logits are wanted


@dataclass(frozen=True)
class Buffer:
    """Float32 activations, `width` for each row."""

    name: str
    width: int
    rows: Rows = Rows.TOKENS
    slots: int = 1  # in an MoE layer, each row has one for each of its experts

    @property
    def row_bytes(self) -> int:
        return 4 * self.slots * self.width


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values on this rank: f16, or int8 with a scale for each head's."""

    layer: int
    heads: int
    head_width: int
    is_quantized: bool = False
    window: int | None = None  # how many positions a row sees, its own included
    group: int = 0  # which of a segment's page tables it uses

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.heads * (self.head_width + 4 if self.is_quantized else 2 * self.head_width)


@dataclass(frozen=True)
class State:
    """One op's recurrent state on this rank, of which each sequence and snapshot has a slot.

    Draft rows do not change it. Their inputs are kept, and the next step applies the accepted ones.
    """

    name: str
    heads: int
    floats: int  # of one head
    draft_floats: int  # that one head keeps of each draft row

    @property
    def slot_bytes(self) -> int:
        return 4 * self.heads * self.floats

    @property
    def draft_row_bytes(self) -> int:
        return 4 * self.heads * self.draft_floats


@dataclass(frozen=True)
class Embed:
    """Looks up each token in `table`, which starts at `first_token`. Other tokens get zeros."""

    table: str
    first_token: int
    out: Buffer
    scale: float = 1.0


@dataclass(frozen=True)
class Clear:
    """Fills `out` with zeros, which is what a rank with an empty shard adds to an all-reduce."""

    out: Buffer


@dataclass(frozen=True)
class Add:
    """out += branch * branch_scale"""

    branch: Buffer
    out: Buffer
    branch_scale: float = 1.0


@dataclass(frozen=True)
class AddNorm:
    """residual += branch * branch_scale, then out = rmsnorm(residual) * weight * gain."""

    residual: Buffer
    branch: Buffer | None
    weight: str
    epsilon: float
    out: Buffer
    branch_scale: float = 1.0
    gain: float = 1.0


@dataclass(frozen=True)
class SumSquares:
    """Cuts each row of `x` into runs of `width` columns, and sums the squares of some `runs`.

    The sums go into the columns of `out` from `first_column` on.
    """

    x: Buffer
    width: int
    runs: range
    out: Buffer
    first_column: int


@dataclass(frozen=True)
class ShardedNorm:
    """An RMS norm in place, of a row of `size` values of which `x` has only some.

    The whole row's squares add up to the sum of these `columns` of `squares`.
    """

    x: Buffer
    weight: str
    squares: Buffer
    columns: range
    size: int
    epsilon: float


@dataclass(frozen=True)
class Matmul:
    """out = x @ weight.T"""

    x: Buffer
    weight: str
    out: Buffer


@dataclass(frozen=True)
class GatedMatmul:
    """out = activation(x @ gate.T) * (x @ up.T)"""

    x: Buffer
    gate: str
    up: str
    out: Buffer
    activation: Activation = "silu"


@dataclass(frozen=True)
class Route:
    """Picks each row's `active` best-scoring experts. It may overwrite `scores`.

    The first columns of `ids` get the experts' ids as floats, and those of `weights` their softmax.
    """

    scores: Buffer
    experts: int
    active: int
    renormalize: bool  # whether the softmax is over the active experts alone
    ids: Buffer
    weights: Buffer


@dataclass(frozen=True)
class Experts:
    """A stack of matrices, and which of them each row uses."""

    count: int
    active: int
    held: range  # the others are left to other ranks
    ids: Buffer  # from a Route


@dataclass(frozen=True)
class ExpertGatedMatmul:
    """A GatedMatmul by each of a row's experts, into the slots of `out`.

    `gate` and `up` alternate between experts every `interleave` rows.
    """

    x: Buffer
    experts: Experts
    gate: str
    up: str
    interleave: int
    out: Buffer
    activation: Activation = "silu"


@dataclass(frozen=True)
class ExpertMatmul:
    """Multiplies each slot of `x` by its expert's matrix, and sums a row's slots by `weights`.

    `weight` holds each expert's rows together.
    """

    x: Buffer
    experts: Experts
    weight: str
    weights: Buffer  # from a Route
    out: Buffer


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm of each query head and each key head."""

    queries: str
    keys: str
    size: int  # of a head without its padding
    epsilon: float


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
    """Adds biases, normalises heads, rotates them by position, and caches keys and values."""

    queries: Buffer
    keys: Buffer
    values: Buffer
    cache: Cache
    rope: Rope
    biases: tuple[str, ...] | None = None  # of the queries, keys and values
    head_norm: HeadNorm | None = None


@dataclass(frozen=True)
class Attend:
    """Causal attention. Query head h reads the cache's head (h + head_offset) // group."""

    queries: Buffer
    cache: Cache
    group: int
    head_offset: int
    scale: float
    out: Buffer


@dataclass(frozen=True)
class SigmoidGate:
    """x *= sigmoid(gate). If `is_per_row`, the first column of `gate` serves the whole row."""

    x: Buffer
    gate: Buffer
    is_per_row: bool = False


@dataclass(frozen=True)
class GatedNorm:
    """x = rmsnorm(x) * weight * silu(gate), for each head. All heads share the weight."""

    x: Buffer
    gate: Buffer
    weight: str
    head_width: int
    size: int  # of a head without its padding
    epsilon: float


@dataclass(frozen=True)
class CausalConv:
    """x = silu(the sum over a sequence's last `taps` rows of x * weight), for each column.

    `weight` is [head, tap, column], with the oldest row's tap first.
    """

    x: Buffer
    weight: str
    head_width: int
    taps: int

    @property
    def state(self) -> State:
        """The rows before the next one."""
        heads = self.x.width // self.head_width
        return State(self.weight, heads, (self.taps - 1) * self.head_width, self.head_width)


@dataclass(frozen=True)
class Decay:
    """x = exp(rate * softplus(x + bias)), with a bias and a negative rate for each column."""

    x: Buffer
    bias: str
    rate: str


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule. Each value head has a state S of [key_width, value_width].

    For each row, with its query q and its key k scaled to unit length:

        S = diag(decay) S
        S += outer(k, sigmoid(beta) * (v - k S))
        out = scale * q S

    Value head h reads the key head (h + head_offset) // group, and column h + first_gate of
    `beta`. Its decay is that column of `decay`, or else the h-th run of `key_width` columns.
    """

    name: str  # of its state
    queries: Buffer
    keys: Buffer
    values: Buffer
    decay: Buffer
    beta: Buffer
    key_width: int
    value_width: int
    group: int
    head_offset: int
    first_gate: int
    decays_per_channel: bool
    scale: float
    out: Buffer

    @property
    def state(self) -> State:
        """Of a draft row, it keeps the key, the value, the decay and a vector for beta."""
        decay = self.key_width if self.decays_per_channel else LANES
        draft_floats = self.key_width + self.value_width + decay + LANES
        heads = self.values.width // self.value_width
        return State(self.name, heads, self.key_width * self.value_width, draft_floats)


@dataclass(frozen=True)
class Copy:
    """Copies the rows of `x` that `out` holds, and as many columns as both have room for."""

    x: Buffer
    out: Buffer
    first_column: int = 0
    first_out_column: int = 0

    @property
    def columns(self) -> int:
        return min(self.x.width - self.first_column, self.out.width - self.first_out_column)


@dataclass(frozen=True)
class AllReduce:
    """Replaces `x` by its sum over the ranks of the stage."""

    x: Buffer
    is_precise: bool = False  # whether it must be sent as f32, whatever the wire format


@dataclass(frozen=True)
class AllGather:
    """Joins the columns of the stage's ranks, `widths[n]` from each, into every row of `out`."""

    x: Buffer
    widths: tuple[int, ...]
    out: Buffer
    is_quantized: bool = False  # it may be sent as int8, since only integer matmuls read `out`


@dataclass(frozen=True)
class Send:
    """Hands `x` to ranks of the next stage."""

    x: Buffer
    targets: tuple[int, ...]


@dataclass(frozen=True)
class Receive:
    """Fills `x` from a rank of the stage before."""

    x: Buffer
    source: int


Collective = AllReduce | AllGather | Send | Receive
Op = (
    Embed
    | Clear
    | Copy
    | Add
    | AddNorm
    | Matmul
    | GatedMatmul
    | SumSquares
    | ShardedNorm
    | Route
    | ExpertGatedMatmul
    | ExpertMatmul
    | RopeStore
    | Attend
    | SigmoidGate
    | GatedNorm
    | CausalConv
    | Decay
    | DeltaRule
    | Collective
)


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    result: Buffer
    hidden: Buffer | None = None  # the input of the LM head, if it has that

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(op.rope for op in self.ops if isinstance(op, RopeStore)))

    @property
    def caches(self) -> list[Cache]:
        return [op.cache for op in self.ops if isinstance(op, RopeStore)]

    @property
    def states(self) -> list[State]:
        return [op.state for op in self.ops if isinstance(op, CausalConv | DeltaRule)]

    @property
    def collectives(self) -> list[Collective]:
        return [op for op in self.ops if isinstance(op, Collective)]
