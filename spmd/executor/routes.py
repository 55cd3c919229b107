"""The ways by which a leader's commands reach the other ranks of its replica."""

from collections.abc import Sequence
from typing import NamedTuple

from spmd.distributed.tree import TreeNode
from spmd.parallel.plan import Plan


class Routes(NamedTuple):
    """A rank hears from one other only, so that commands come in order, and passes them on.

    Steps go down a tree of the working ranks, where a parent is never in a later stage than its
    child. Idle ranks have a tree of their own.
    """

    source: int | None
    steps: list[int]
    drafts: list[int]  # those of `steps` that lead to the MTP head's ranks
    everything_else: list[int]

    @classmethod
    def of(
        cls, rank: int, replica: Sequence[int], plan: Plan, mtp_ranks: Sequence[int]
    ) -> "Routes":
        leader, *followers = replica
        working = [leader, *(each for each in plan.ranks if each != leader)]
        idle = [leader, *sorted(set(followers) - set(working))]
        at_work, at_rest = (
            TreeNode.of(rank, ranks) if rank in ranks else TreeNode(None, [])
            for ranks in (working, idle)
        )
        drafts = [each[0] for each in at_work.subtrees if set(each) & set(mtp_ranks)]
        source = (at_work if rank in working else at_rest).parent
        return cls(source, at_work.children, drafts, at_work.children + at_rest.children)
