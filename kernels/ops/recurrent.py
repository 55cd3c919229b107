"""The ops of layers that keep a state of fixed size."""

from dataclasses import dataclass

from spmd.kernels.formats import LANES
from spmd.kernels.ops.buffers import Buffer

L2_EPSILON = 1e-6  # added to the squared length of the delta rule's queries and keys
MIN_DECAY = 1e-20  # a smaller one counts as zero, since subnormal numbers are slow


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


RecurrentOp = CausalConv | Decay | DeltaRule
