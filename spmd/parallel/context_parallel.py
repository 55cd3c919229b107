"""Decode context parallelism: ranks that would each copy a KV head deal out its pages instead.

They gather each other's queries, attend over their own pages, and send each result to the rank
whose head it is, which merges them.
"""

from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from spmd.kernels import ops
from spmd.parallel.shard import Shard, divide, kv_units
from spmd.partition import even_parts


class ContextGroup(NamedTuple):
    """The members of a stage that deal out one KV head."""

    members: tuple[int, ...]
    heads: tuple[int, ...]  # how many query heads each has
    pages: ops.CacheShard  # this rank's

    @classmethod
    def of(cls, shard: Shard, kv_heads: int, queries_per_kv: int) -> "ContextGroup | None":
        """Returns None if the rank keeps all pages, as it does if its queries span two KV heads."""
        size = shard.plan.decode_context_parallel_size
        if size == 1:
            return None
        heads = divide(kv_heads * queries_per_kv, shard.stage.shares)
        working = (member for member, own in enumerate(heads) if own)
        for _, alike in groupby(working, lambda member: kv_units(heads[member], queries_per_kv)):
            run = tuple(alike)
            for part in even_parts(range(len(run)), -(-len(run) // size)):
                members = run[part.start : part.stop]
                if shard.member in members and len(members) > 1:
                    held = even_parts(range(size), len(members))[members.index(shard.member)]
                    counts = tuple(len(heads[member]) for member in members)
                    return cls(members, counts, ops.CacheShard(size, held))
        return None

    def attention(self, op: ops.Attend) -> list[ops.Op]:
        """Returns the ops that stand in for attention over the whole cache."""
        ranks, heads, own = len(self.members), sum(self.heads), op.queries
        own_heads = own.width // op.cache.query_width
        width = op.out.width // own_heads
        step = width + ops.LSE_WIDTH
        queries = replace(own, name="gathered queries", width=heads * op.cache.query_width)
        results = replace(op.out, name="partial attention", width=heads * step)
        parts = replace(op.out, name="own partial attention", width=ranks * own_heads * step)
        query_widths = tuple(count * op.cache.query_width for count in self.heads)
        borders = pairwise(accumulate((count * step for count in self.heads), initial=0))
        columns = tuple(range(*each) for each in borders)
        return [
            ops.AllToAll(own, self.members, (range(own.width),) * ranks, query_widths, queries),
            replace(op, queries=queries, group=heads, head_offset=0, out=results, sinks=None),
            ops.AllToAll(results, self.members, columns, (own_heads * step,) * ranks, parts),
            ops.MergeAttention(parts, width, op.out, op.sinks),
        ]
