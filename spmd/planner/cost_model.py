"""What each rank's ops hold, read and compute, counted from the Program that would run.

Blocks that are alike are counted once, and so are ranks, which keeps large plans quick.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.io.model_file import Header
from spmd.io.spec import Attention, Mixture
from spmd.io.tensors import block_tensors, embedding
from spmd.kernels import ops
from spmd.kernels.formats import BLOCK, SUPER_TILES
from spmd.parallel.builder import block_ops
from spmd.parallel.plan import Plan, Stage
from spmd.parallel.shard import EMBEDDING, Shard, divide
from spmd.planner.experts import imbalance
from spmd.planner.stages import block_loads

# `benchmarks/forecasts.py` checks these against real runs.
OPS_PER_VALUE = 16  # what rounding, copying or normalising an activation costs, in float operations
ATTENTION_COST = 1.4  # of one of its operations, beside a matmul's
EXPERT_COST = 1.4  # of reading a byte of experts, which lie in scattered pieces
SHARED_BUFFERS = ("residual", "normed", "branch")


class Work(NamedTuple):
    weight_bytes: float = 0
    kv_bytes: float = 0  # for each token of context
    row_bytes: float = 0  # of activations, for each row of a step
    read_bytes: float = 0  # by a step of one row
    matmul_ops: float = 0  # for each row
    other_ops: float = 0
    attention_ops: float = 0  # for each row and each position before it
    calls: float = 0


class BlockWork(NamedTuple):
    """One kind of block on the ranks of a stage."""

    work: NDArray[np.float64]  # [rank, the fields of Work]
    collectives: list[ops.Op]  # of the first rank


class CostModel:
    def __init__(self, header: Header, quantises_cache: bool = False) -> None:
        self.header, self._rounds_cache, spec = header, quantises_cache, header.spec
        firsts: dict[object, int] = {}
        self._kinds = [firsts.setdefault(self._kind(block), block) for block in range(spec.blocks)]
        self.loads = cache(block_loads(header, quantises_cache))
        self._blocks = cache(self._count_block)
        self._seen: dict[object, tuple[Work, list[ops.Op]]] = {}

    def stage(
        self, plan: Plan, stage: Stage, is_heterogeneous: bool
    ) -> list[tuple[int, int, BlockWork]]:
        """Each kind of block in the stage: the first of its kind, their number, and one's work."""
        counts = Counter(self._kinds[stage.first_block : stage.last_block + 1])
        spec, options = (
            self.header.spec,
            (stage.shares, plan.exact, plan.whole_experts, is_heterogeneous),
        )
        counts[EMBEDDING] = stage.first_block == 0
        found = [(block, n, self._blocks(block, *options)) for block, n in counts.items() if n]
        if spec.tied and len(plan.stages) == 1:  # the logits' block holds the table already
            block, count, (work, collectives) = found.pop()
            lookup = work * (np.arange(len(Work._fields)) != Work._fields.index("weight_bytes"))
            found.append((block, count, BlockWork(lookup, collectives)))
        return found

    def _kind(self, block: int) -> object:
        tensors = block_tensors(self.header.spec, block)
        return self.header.spec.half(block), *(
            (each.role, self.header.formats.get(each.name)) for each in tensors
        )

    def _count_block(
        self,
        block: int,
        shares: tuple[float, ...],
        exact: bool,
        whole_experts: bool,
        is_heterogeneous: bool,
    ) -> BlockWork:
        spec, members = self.header.spec, tuple(range(len(shares)))
        plan = Plan((Stage(max(block, 0), max(block, 0), members, shares),), exact, whole_experts)
        tensors = [embedding(spec), *block_tensors(spec, max(block, 0))]
        half = None if block == EMBEDDING else spec.half(block)
        units = {axis.units for t in tensors for axis in (t.rows, t.columns) if axis}
        cuts = [divide(count, shares) for count in sorted({*units, *(t.experts for t in tensors)})]
        panelled = {t.columns for t in tensors if t.columns and t.columns.split}
        panels = [(divide(axis.units, shares), axis.unit) for axis in panelled]
        found = []
        for member in members:
            shard = Shard(spec, plan, member, is_heterogeneous, self._rounds_cache)
            sizes = [len(cut[member]) for cut in cuts]
            sizes += [_super_columns(cut[member], unit) for cut, unit in panels]
            if isinstance(half, Attention):
                sizes.append(len(shard.kv_heads(half)))
            sizes.append(
                is_heterogeneous + (is_heterogeneous and member == 0)
            )  # the first then routes for all
            key = block, len(shares) == 1, exact, whole_experts, *sizes
            if key not in self._seen or member == 0:
                self._seen[key] = self._count_rank(shard, block)
            found.append(self._seen[key])
        work = np.array([each for each, _ in found])
        if whole_experts and isinstance(half, Mixture):
            work[:, Work._fields.index("read_bytes")] *= imbalance(half, shares)
        return BlockWork(work, found[0][1])

    def _count_rank(self, shard: Shard, block: int) -> tuple[Work, list[ops.Op]]:
        sizes = {part.tensor.name: part.size(self.header) for part in shard.block_parts(block)}
        program = block_ops(shard, self.header.formats, block)
        buffers = {v for op in program for v in vars(op).values() if isinstance(v, ops.Buffer)}
        own = [each for each in buffers if each.name not in SHARED_BUFFERS]
        held = Work(sum(sizes.values()), row_bytes=sum(each.row_bytes for each in own))
        total = np.sum([held, *(_count_op(op, sizes) for op in program)], axis=0)
        return Work(*total), [op for op in program if isinstance(op, ops.Collective)]


def _super_columns(held: range, unit: int) -> int:
    width = BLOCK * SUPER_TILES
    return -(-held.stop * unit // width) - held.start * unit // width


def _count_op(op: ops.Op, sizes: dict[str, int]) -> Work:
    """`row_bytes` here is for the backend's temporaries: inputs as int8, gates and slots."""
    match op:
        case ops.Matmul(x, weight, out):
            return _product(x, out, sizes[weight], 1)
        case ops.GatedMatmul(x, gate, up, out):
            return _product(x, out, sizes[gate] + sizes[up], 2)
        case ops.Dispatch(x, _, experts, gate, up, _, out) if out.width:
            size = (sizes[gate] + sizes[up]) * experts.active / experts.count
            return _product(x, out, size, 2, experts)
        case ops.Combine(x, experts, down, out):
            return _product(x, out, sizes[down] * experts.active / experts.count, 1, experts)
        case ops.Attend(queries, cache):
            attention_ops = 4 * queries.width * ATTENTION_COST
            return Work(kv_bytes=cache.bytes_per_token, attention_ops=attention_ops, calls=1)
        case ops.RopeStore(queries, keys):
            return Work(other_ops=(queries.width + 4 * keys.width) * OPS_PER_VALUE, calls=1)
        case ops.AddNorm(residual):
            return Work(other_ops=2 * residual.width * OPS_PER_VALUE, calls=1)
    return Work(calls=1)


def _product(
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
