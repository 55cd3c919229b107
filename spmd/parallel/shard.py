"""The sharding rule: which blocks, heads, FFN columns, experts and vocabulary a rank holds."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from spmd.io.parts import Part
from spmd.io.spec import Attention, Mixture, ModelSpec
from spmd.io.tensors import Axis, Split, Tensor, block_tensors, embedding
from spmd.parallel.plan import Plan, Stage

EMBEDDING = -1  # as a block; it goes with block 0


@dataclass(frozen=True)
class Shard:
    """The share of a rank that is not idle. Its ranges may be unequal or empty."""

    spec: ModelSpec
    plan: Plan
    rank: int
    is_heterogeneous: bool = False  # whether the ranks of its stage differ in their arithmetic
    quantises_cache: bool = False

    @classmethod
    def whole(cls, spec: ModelSpec) -> "Shard":
        return cls(spec, Plan.equal_shares(spec, 1), 0)

    @cached_property
    def stage(self) -> Stage:
        return next(stage for stage in self.plan.stages if self.rank in stage.ranks)

    @cached_property
    def member(self) -> int:
        return self.stage.ranks.index(self.rank)

    @property
    def embeds(self) -> bool:
        return self.stage.first_block == 0

    @property
    def has_logits(self) -> bool:
        return self.stage.last_block == self.spec.blocks - 1

    @property
    def layers(self) -> tuple[float, float]:
        """From one up to the other. A half is where a layer's attention ends."""
        return self.stage.first_block / 2, min(self.stage.blocks.stop / 2, len(self.spec.layers))

    @property
    def source(self) -> int:
        """The rank of the stage before that feeds this one."""
        before = self.plan.stages[self.plan.stages.index(self.stage) - 1].ranks
        return before[self.member % len(before)]

    @property
    def targets(self) -> tuple[int, ...]:
        after = self.plan.stages[self.plan.stages.index(self.stage) + 1].ranks
        return after[self.member :: len(self.stage.ranks)]

    def held(self, units: int) -> range:
        return divide(units, self.stage.shares)[self.member]

    def widths(self, axis: Axis) -> tuple[int, ...]:
        """How many of an axis's values each rank of the stage holds."""
        return tuple(len(held) * axis.unit for held in divide(axis.units, self.stage.shares))

    def kv_heads(self, attention: Attention) -> range:
        """A KV head whose query heads lie on several ranks is repeated on each of them."""
        heads, group = self.held(attention.heads), attention.group
        return heads and range(heads.start // group, -(-heads.stop // group))

    def experts(self, mixture: Mixture) -> range:
        """Those of which it holds any part."""
        return self.held(mixture.experts) if self.plan.whole_experts else range(mixture.experts)

    def parts(self) -> list[Part]:
        """What the rank maps. Norms and routers are held whole."""
        blocks = [EMBEDDING] * self.embeds + list(self.stage.blocks)
        return list(dict.fromkeys(part for block in blocks for part in self.block_parts(block)))

    def block_parts(self, block: int) -> list[Part]:
        tensors = [] if block == EMBEDDING else list(block_tensors(self.spec, block))
        if block == EMBEDDING or (self.spec.tied and block == self.spec.blocks - 1):
            tensors.append(embedding(self.spec))
        return [part for part in map(self._part, tensors) if all(part.shape)]

    def _part(self, tensor: Tensor) -> Part:
        if self.plan.whole_experts and tensor.role.startswith("expert_"):
            return Part(tensor, experts=self.held(tensor.experts))
        if tensor.columns and tensor.columns.split and not self.plan.exact:
            return Part(tensor, columns=self.held(tensor.columns.units))
        if tensor.rows.split is Split.KV_HEADS:
            attention = self.spec.layers[tensor.layer or 0].attention
            assert isinstance(attention, Attention)
            return Part(tensor, self.kv_heads(attention))
        return Part(tensor, self.held(tensor.rows.units) if tensor.rows.split else None)


@lru_cache(4096)
def divide(units: int, shares: tuple[float, ...]) -> tuple[range, ...]:
    """Consecutive ranges, as near to the shares as whole units allow."""
    totals = list(accumulate(shares, initial=0))
    borders = (int(units * total / totals[-1] + 0.5) for total in totals)
    return tuple(range(start, stop) for start, stop in pairwise(borders))
