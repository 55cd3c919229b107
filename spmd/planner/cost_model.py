"""The one cost model: what a rank holds, reads and computes, from the ops that it would run.

It knows no kind of layer. Sublayers that are alike are priced once, and so are ranks, which keeps
large plans quick.
"""

from collections import Counter
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from spmd.io.header import Header
from spmd.kernels import ops
from spmd.kernels.backend import PAGE
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import BLOCK, SUPER_TILES
from spmd.kernels.grid_formats import GridFormat
from spmd.models.spec import EMBEDDING
from spmd.models.tensors import Axis
from spmd.parallel.builder import sublayer_ops
from spmd.parallel.plan import Plan, Stage
from spmd.parallel.shard import Shard
from spmd.planner.cache_size import StatePoolSize, pool_pages
from spmd.planner.experts import ExpertShape, imbalance
from spmd.planner.op_costs import Work, price, with_grid_lookups
from spmd.planner.stages import SublayerBytes, tokenizer_bytes

SHARED_BUFFERS = ("residual", "normed", "branch")  # all sublayers use the same memory for these


class SublayerWork(NamedTuple):
    """One kind of sublayer on the ranks of a stage."""

    work: NDArray[np.float64]  # [rank, the fields of Work]
    program: list[ops.Op]  # of the first rank that has the most collectives

    @property
    def collectives(self) -> list[ops.Collective]:
        return _collectives(self.program)


class CostModel:
    def __init__(self, header: Header, quantizes_cache: bool = False) -> None:
        self.header, self._quantizes_cache = header, quantizes_cache
        firsts: dict[object, int] = {}
        indexes = range(header.spec.sublayer_count)
        self._kinds = [firsts.setdefault(self._kind(index), index) for index in indexes]
        self._sublayer, self.loads = cache(self._price_sublayer), cache(self._loads)
        self._seen: dict[object, tuple[Work, list[ops.Op]]] = {}

    def stage(
        self, plan: Plan, stage: Stage, is_heterogeneous: bool
    ) -> list[tuple[int, int, SublayerWork]]:
        """Returns the first index, the count and the work of each kind of sublayer in a stage."""
        counts = Counter(self._kinds[stage.first_sublayer : stage.last_sublayer + 1])
        counts[EMBEDDING] = stage.first_sublayer == 0
        options = stage.shares, structs.replace(plan, stages=()), is_heterogeneous
        found = [(index, n, self._sublayer(index, *options)) for index, n in counts.items() if n]
        if self.header.spec.lm_head.tied and len(plan.stages) == 1:  # the LM head has the table
            index, count, embedding = found.pop()
            work = Work(*embedding.work.T)
            lookup = np.transpose(
                work._replace(weight_bytes=work.weight_bytes - work.embedding_bytes)
            )
            found.append((index, count, embedding._replace(work=lookup)))
        return found

    def are_alike(self, index: int, other: int) -> bool:
        return index != EMBEDDING and self._kinds[index] == self._kinds[other]

    def window(self, index: int) -> int | None:
        """Returns the window of a sublayer's KV cache, if it has one."""
        cache = None if index == EMBEDDING else self._caches.get(self._kinds[index])
        return cache.window if cache else None

    @cached_property
    def max_kv_heads(self) -> int:
        return max((cache.heads for cache in self._caches.values()), default=1)

    def max_sharers(self, ranks: int) -> int:
        """Returns how many of a stage's ranks may share a KV head of a layer without a window."""
        heads = (cache.heads for cache in self._caches.values() if not cache.window)
        return -(-ranks // min(heads, default=ranks))

    @cached_property
    def _caches(self) -> dict[int, ops.Cache]:
        """The KV cache of each kind of sublayer that has one, when it is not split."""
        every = ((index, op) for index in set(self._kinds) for op in self._unsplit(index).program)
        return {index: op.cache for index, op in every if isinstance(op, ops.Attend)}

    @cached_property
    def _expert_shapes(self) -> dict[int, ExpertShape]:
        return {
            index: ExpertShape(op.experts.count, op.experts.active, op.out.width, op.interleave)
            for index in set(self._kinds)
            for op in self._unsplit(index).program
            if isinstance(op, ops.ExpertGatedMatmul)
        }

    def _loads(
        self, context: int, sequences: int = 1, states: StatePoolSize | None = None
    ) -> SublayerBytes:
        """Returns the bytes that each sublayer holds and reads, with `context` tokens cached."""
        spec, embedding = self.header.spec, Work(*self._unsplit(EMBEDDING).work[0])
        work = Work(*np.array([self._unsplit(kind).work[0] for kind in self._kinds]).T)
        windows = [self.window(kind) for kind in self._kinds]
        seen = np.array([min(window or context, context) for window in windows])
        pages = np.array([pool_pages(window, context, sequences) for window in windows])
        held = work.weight_bytes + work.kv_bytes * pages * PAGE
        held += states.bytes(work.state_bytes, work.draft_bytes) if states else 0
        held[0] += embedding.weight_bytes + tokenizer_bytes(spec.vocabulary)
        read = work.read_bytes + (work.kv_bytes + work.shared_kv_bytes) * seen
        tied, shapes = embedding.embedding_bytes * spec.lm_head.tied, self._expert_shapes.values()
        uncut = tuple(n for n in range(spec.sublayer_count) if n not in spec.cuts)
        return SublayerBytes(held, read, tied, frozenset(shapes), uncut)

    def _kind(self, index: int) -> object:
        """Returns a key that is equal for sublayers that cost the same."""
        header, tensors = self.header, self.header.sublayer_tensors(index)
        stored = ((header.layouts[each.name], header.formats.get(each.name)) for each in tensors)
        return header.spec.sublayer(index), *stored

    def _unsplit(self, index: int) -> SublayerWork:
        return self._sublayer(index, (1,), Plan(()), False)

    def _price_sublayer(
        self, index: int, shares: tuple[float, ...], options: Plan, is_heterogeneous: bool
    ) -> SublayerWork:
        """`options` is the plan without its stages."""
        members, tensors = tuple(range(len(shares))), self.header.sublayer_tensors(index)
        plan = structs.replace(
            options, stages=(Stage(max(index, 0), max(index, 0), members, shares),)
        )
        is_split = plan.decode_context_parallel_size > 1 and index in self._caches
        axes = [*{axis for t in tensors for axis in (t.rows, t.columns) if axis and axis.is_split}]
        stacks, found = [*{tensor.experts for tensor in tensors if tensor.experts}], []
        for member in members:
            shard = Shard(self.header, plan, member, is_heterogeneous, self._quantizes_cache)
            sizes = [_part_size(shard, axis) for axis in axes]
            experts = [len(shard.experts(count)) for count in stacks]
            kind = len(shares) == 1, options, is_heterogeneous, is_heterogeneous and member == 0
            # Which pages of a split cache a rank holds depends on its neighbours too.
            key = index, *kind, *sizes, *experts, is_split and (shares, member)
            if key not in self._seen or member == 0:  # only its collectives have the right widths
                self._seen[key] = self._price_rank(shard, index)
            found.append(self._seen[key])
        work = np.array([each for each, _ in found])
        if plan.whole_experts and stacks:
            work[:, Work._fields.index("read_bytes")] *= imbalance(
                self._expert_shapes[index], shares
            )
        return SublayerWork(
            work, max((program for _, program in found), key=lambda each: len(_collectives(each)))
        )

    def _price_rank(self, shard: Shard, index: int) -> tuple[Work, list[ops.Op]]:
        sizes = {part.tensor.name: part.size(self.header) for part in shard.sublayer_parts(index)}
        program = sublayer_ops(shard, index)
        buffers = {v for op in program for v in vars(op).values() if isinstance(v, ops.Buffer)}
        own = [each for each in buffers if each.name not in SHARED_BUFFERS]
        held = Work(sum(sizes.values()), row_bytes=sum(each.row_bytes for each in own))
        work = Work(*np.sum([held, *(self._price(op, sizes) for op in program)], axis=0))
        if any(isinstance(op, ops.RopeStore) and not op.keys for op in program):
            work = work._replace(kv_bytes=0, shared_kv_bytes=work.kv_bytes)
        return work._replace(embedding_bytes=sizes.get("embedding", 0)), program

    def _price(self, op: ops.Op, sizes: dict[str, int]) -> Work:
        format = self.header.formats.get(getattr(op, "weight", None) or getattr(op, "up", ""))
        work = price(op, sizes)
        return (
            with_grid_lookups(work) if isinstance(FORMATS.get(format or ""), GridFormat) else work
        )


def _collectives(program: list[ops.Op]) -> list[ops.Collective]:
    return [op for op in program if isinstance(op, ops.Collective)]


def _part_size(shard: Shard, axis: Axis) -> tuple[int, int]:
    """Returns how many units of an axis a rank holds, and how many super-blocks they touch."""
    held, width = shard.units(axis), BLOCK * SUPER_TILES
    super_blocks = -(-held.stop * axis.unit // width) - held.start * axis.unit // width
    return len(held), super_blocks if axis.unit >= BLOCK else 0
