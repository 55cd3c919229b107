"""Where a multi-token prediction (MTP) head runs, and which rows of the LM head it drafts from."""

from typing import NamedTuple

from spmd.io.parts import Part
from spmd.kernels.formats import LANES
from spmd.models.tensors import Axis
from spmd.parallel.plan import Plan, Stage
from spmd.parallel.shard import Shard, divide
from spmd.record import Record

# Tokenizers number their tokens from the most frequent on, and add the special ones at the end.
FREQUENT_PART, SPECIAL_PART = 1 / 4, 1 / 96


class MtpParts(NamedTuple):
    """What a rank maps for the head, beyond its parts of the target model."""

    joined: list[Part]  # to the target's, whose embedding and LM head it shares if split alike
    apart: list[Part]  # or else all that it needs
    reduced: list[Part]  # rows of the LM head, of which each rank has its share

    @property
    def added(self) -> list[Part]:
        return self.joined + self.apart + self.reduced


class MtpPlan(Record, frozen=True):
    """The head runs in the last stage, which has the hidden states."""

    is_split: bool  # over that stage's ranks, or else whole on the first of them
    # The reduced vocabulary is used while it lacks less than this part of the latest tokens.
    max_missed: float

    def within(self, plan: Plan) -> Plan:
        """Returns the plan of the head as a model of its own. Drafts never need to be exact."""
        last, count = plan.stages[-1], None if self.is_split else 1
        stage = Stage(0, 2, last.ranks[:count], last.shares[:count])
        return Plan((stage,), whole_experts=plan.whole_experts)

    def shard(self, target: Shard) -> Shard | None:
        """Returns the share of the head that goes with this share of the model, if any does."""
        plan, header = self.within(target.plan), target.header.mtp
        if not header or target.rank not in plan.ranks:
            return None
        is_heterogeneous = self.is_split and target.is_heterogeneous
        return Shard(header, plan, target.rank, is_heterogeneous, target.quantizes_cache)

    def parts(self, target: Shard) -> MtpParts:
        if not (head := self.shard(target)):
            return MtpParts([], [], [])
        *_, table = head.header.sublayer_tensors(head.stage.last_sublayer)
        frequent, special = ReducedVocabulary.of(table.rows)
        held = [divide(len(frequent), head.stage.shares)[head.member]]
        held += [special] * (head.rank == head.stage.ranks[-1])
        reduced = [Part(table, rows) for rows in held if rows and self.max_missed]
        if head.stage.ranks != target.stage.ranks:
            return MtpParts([], head.parts(), reduced)
        mapped = {part.tensor.name for part in target.parts()}
        return MtpParts([p for p in head.parts() if p.tensor.name not in mapped], [], reduced)

    def describe(self, plan: Plan) -> str:
        ranks = self.within(plan).ranks
        return f"split over {len(ranks)} ranks" if len(ranks) > 1 else f"on rank {ranks[0]}"


class ReducedVocabulary(NamedTuple):
    """The two runs of the LM head's rows that it keeps, counted in strips."""

    frequent: range
    special: range

    @classmethod
    def of(cls, rows: Axis) -> "ReducedVocabulary":
        first_special = int(rows.units * (1 - SPECIAL_PART))
        return cls(range(int(rows.units * FREQUENT_PART)), range(first_special, rows.units))

    def lacks(self, token: int) -> bool:
        return self.frequent.stop <= token // LANES < self.special.start
