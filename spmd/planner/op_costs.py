"""The price of each op. `benchmarks/forecasts.py` checks the constants against real runs."""

from collections.abc import Mapping
from typing import NamedTuple, assert_never

from spmd.kernels import ops

OPS_PER_VALUE = (
    16  # what quantising, copying or normalising an activation costs, in float operations
)
OPS_PER_STATE_VALUE = 10  # for each row, in the delta rule
ATTENTION_COST = 1.4  # of one of its operations, beside a matmul's
GRID_COST = 10  # of looking weights up in a grid, in rows of their matmul
EXPERT_COST = 1.4  # of reading a byte of experts, which lie in scattered pieces


class Work(NamedTuple):
    weight_bytes: float = 0
    kv_bytes: float = 0  # for each token in the cache
    row_bytes: float = 0  # of activations, for each row of a step
    read_bytes: float = 0  # by a step of one row
    matmul_ops: float = 0  # for each row
    unpack_ops: float = 0  # in a step of one row, counted as a matmul's
    other_ops: float = 0
    attention_ops: float = 0  # for each row and each position that it attends to
    calls: float = 0
    state_bytes: float = 0  # for each slot of recurrent state
    draft_bytes: float = 0  # that a sequence's slot keeps for each draft token
    shared_kv_bytes: float = 0  # read for each token, in a cache that another layer holds
    embedding_bytes: float = 0  # among `weight_bytes`


def price(op: ops.Op, sizes: Mapping[str, int]) -> Work:
    """`sizes` has the bytes of each weight. An op that has no price here is an error.

    `row_bytes` counts only the backend's temporaries: inputs as int8, gates and slots.
    """
    match op:
        case ops.Matmul(x, weight, out):
            return _matmul(x, out, sizes[weight], 1)
        case ops.HeadMatmul(x, weight, heads, out):
            work = _matmul(x, out, sizes[weight], 1)
            copies = x.row_bytes + out.row_bytes  # sorted by head
            return work._replace(
                matmul_ops=work.matmul_ops / heads, row_bytes=work.row_bytes + copies
            )
        case ops.GatedMatmul(x, gate, up, out):
            return _matmul(x, out, sizes[gate] + sizes[up], 2)
        case ops.ExpertGatedMatmul(x, experts, gate, up, _, out):
            size = (sizes[gate] + sizes[up]) * experts.active / experts.count
            return _matmul(x, out, size, 2, experts)
        case ops.ExpertMatmul(x, experts, weight, _, out):
            size = sizes.get(weight, 0) * experts.active / experts.count
            return _matmul(x, out, size, 1, experts)
        case ops.Attend(queries, cache):
            attention_ops = 4 * queries.width * ATTENTION_COST * cache.shard.fraction
            kv_bytes = cache.bytes_per_token * cache.shard.fraction
            return Work(kv_bytes=kv_bytes, attention_ops=attention_ops, calls=1)
        case ops.MergeAttention(x):
            return _rowwise(x.width)
        case ops.CausalConv(x, taps=taps):
            return _recurrent(op.state, x.width * (2 * taps + OPS_PER_VALUE))
        case ops.DeltaRule():
            return _recurrent(op.state, op.state.heads * op.state.floats * OPS_PER_STATE_VALUE)
        case ops.RopeStore(queries, keys):
            return _rowwise(queries.width + (4 * keys.width if keys else 0))
        case ops.AddNorm(residual):
            return _rowwise(2 * residual.width)
        case ops.SumSquares(x) | ops.ShardedNorm(x) | ops.SigmoidGate(x) | ops.Decay(x):
            return _rowwise(x.width)
        case ops.Scale(x) | ops.SoftCap(x) | ops.ActivateAndMul(x):
            return _rowwise(x.width)
        case ops.GatedNorm(x):
            return _rowwise(2 * x.width)
        case ops.Route(_, experts, active):
            return Work(other_ops=experts * (active + OPS_PER_VALUE), calls=1)
        case ops.AddBias(x):
            return Work(other_ops=x.width, calls=1)
        case ops.AddExpertBiases(x, active=active):
            return Work(read_bytes=4 * active * x.width, other_ops=2 * active * x.width, calls=1)
        case ops.Add():  # it is nearly always fused into the next norm, whose price includes it
            return Work()
        case ops.Embed() | ops.Clear() | ops.Copy() | ops.ConcatHeads():
            return Work(calls=1)
        case ops.AllReduce() | ops.AllGather() | ops.AllToAll() | ops.Send() | ops.Receive():
            return Work(calls=1)  # traffic.py prices their time on the network
        case _:
            assert_never(op)


def with_grid_lookups(work: Work) -> Work:
    """For a matmul in a format with a grid, whose decode may well be bound by the processor."""
    return work._replace(unpack_ops=work.matmul_ops * GRID_COST)


def _rowwise(values: int) -> Work:
    return Work(other_ops=values * OPS_PER_VALUE, calls=1)


def _recurrent(state: ops.State, float_ops: int) -> Work:
    """A step reads the state and writes it back."""
    sizes = {"state_bytes": state.slot_bytes, "draft_bytes": state.draft_row_bytes}
    return Work(read_bytes=2 * state.slot_bytes, other_ops=float_ops, calls=1, **sizes)


def _matmul(
    x: ops.Buffer, out: ops.Buffer, size: float, matrices: int, experts: ops.Experts | None = None
) -> Work:
    slots = experts.active * len(experts.held) / experts.count if experts else 1
    return Work(
        row_bytes=slots * (4 * out.width * (matrices - 1) + (1.4 + 2 * bool(experts)) * x.width),
        read_bytes=size * (EXPERT_COST if experts else 1),
        matmul_ops=slots * 2 * matrices * x.width * out.width,
        other_ops=slots * (x.width + matrices * out.width) * OPS_PER_VALUE,
        calls=2 * matrices,
    )
