"""The sharding rule: which sublayers a rank runs, and which part of each tensor it holds."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from spmd.io.header import Header
from spmd.io.parts import Part
from spmd.models.spec import EMBEDDING
from spmd.models.tensors import Axis, Tensor
from spmd.parallel.plan import Plan, Stage


@dataclass(frozen=True, eq=False)
class Shard:
    """The share of a rank that is not idle. Its ranges may be unequal or empty."""

    header: Header
    plan: Plan
    rank: int
    is_heterogeneous: bool = False  # whether the ranks of its stage differ in their arithmetic
    quantizes_cache: bool = False
    feeds_mtp: bool = False  # whether the job runs the model's MTP head

    @classmethod
    def whole(cls, header: Header) -> "Shard":
        return cls(header, Plan.equal_shares(header.spec, 1), 0)

    @cached_property
    def stage(self) -> Stage:
        return next(stage for stage in self.plan.stages if self.rank in stage.ranks)

    @cached_property
    def member(self) -> int:
        """Its place among the ranks of its stage."""
        return self.stage.ranks.index(self.rank)

    @property
    def embeds(self) -> bool:
        return self.stage.first_sublayer == 0

    @property
    def has_logits(self) -> bool:
        return self.stage.last_sublayer == self.header.spec.sublayer_count - 1

    @property
    def sublayers(self) -> range:
        """Those of its stage, after the embedding if that is its too."""
        return range(EMBEDDING, self.stage.sublayers.stop) if self.embeds else self.stage.sublayers

    @property
    def layers(self) -> tuple[float, float]:
        """Where its layers start and end. 2.5 lies between layer 2's attention and its FFN."""
        start, stop = self.stage.first_sublayer / 2, self.stage.sublayers.stop / 2
        return start, min(stop, len(self.header.spec.layers))

    @property
    def source(self) -> int:
        """The rank of the stage before that feeds this one."""
        before = self.plan.stages[self.plan.stages.index(self.stage) - 1].ranks
        return before[self.member % len(before)]

    @property
    def targets(self) -> tuple[int, ...]:
        """The ranks of the next stage that this one feeds."""
        after = self.plan.stages[self.plan.stages.index(self.stage) + 1].ranks
        return after[self.member :: len(self.stage.ranks)]

    def units(self, axis: Axis) -> range:
        """The units that it holds. A KV head is on every rank that has one of its query heads."""
        return self.grouped_units(axis.units, axis.group)

    def grouped_units(self, units: int, group: int) -> range:
        return kv_units(self._share_of(units * group), group)

    def owned_units(self, axis: Axis) -> range:
        """As `units`, but a repeated KV head counts only on the rank of its first query head."""
        own = self._share_of(axis.units * axis.group)
        return range(-(-own.start // axis.group), -(-own.stop // axis.group))

    def widths(self, axis: Axis) -> tuple[int, ...]:
        """How many of an axis's values each rank of the stage holds."""
        return tuple(len(held) * axis.unit for held in divide(axis.units, self.stage.shares))

    def experts(self, count: int) -> range:
        """The experts of which it holds any part."""
        return self._share_of(count) if self.plan.whole_experts else range(count)

    def parts(self) -> list[Part]:
        """What the rank maps. A tied embedding is there once."""
        every = (part for index in self.sublayers for part in self.sublayer_parts(index))
        return list({part.tensor.name: part for part in every}.values())

    def sublayer_parts(self, index: int) -> list[Part]:
        parts = map(self._part, self.header.sublayer_tensors(index))
        return [part for part in parts if all(part.shape)]

    def _part(self, tensor: Tensor) -> Part:
        if self.plan.whole_experts and tensor.experts:
            return Part(tensor, experts=self.experts(tensor.experts))
        if tensor.columns and tensor.is_row_parallel and not self.plan.exact:
            return Part(tensor, columns=self.units(tensor.columns))
        return Part(tensor, self.units(tensor.rows) if tensor.rows.is_split else None)

    def _share_of(self, units: int) -> range:
        return divide(units, self.stage.shares)[self.member]


def kv_units(heads: range, group: int) -> range:
    """The KV heads that these query heads read."""
    return heads and range(heads.start // group, -(-heads.stop // group))


@lru_cache(4096)
def divide(units: int, shares: tuple[float, ...]) -> tuple[range, ...]:
    """Consecutive ranges, as near to the shares as whole units allow."""
    totals = list(accumulate(shares, initial=0))
    borders = (int(units * total / totals[-1] + 0.5) for total in totals)
    return tuple(range(start, stop) for start, stop in pairwise(borders))
