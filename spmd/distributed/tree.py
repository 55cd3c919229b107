"""A tree over ranks, so that no rank's messages in a step grow in number with the job."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

FAN_OUT = 4


class TreeNode(NamedTuple):
    """A rank and its subtrees, one after another, are a run of the tree's ranks."""

    parent: int | None
    subtrees: list[Sequence[int]]  # each starts with a child

    @classmethod
    def of(cls, rank: int, ranks: Sequence[int]) -> "TreeNode":
        """The first of `ranks` is the root."""
        parent = None
        while ranks[0] != rank:
            parent, ranks = ranks[0], next(each for each in _subtrees(ranks) if rank in each)
        return cls(parent, _subtrees(ranks))

    @property
    def children(self) -> list[int]:
        return [subtree[0] for subtree in self.subtrees]


def _subtrees(ranks: Sequence[int]) -> list[Sequence[int]]:
    borders = (1 + (len(ranks) - 1) * n // FAN_OUT for n in range(FAN_OUT + 1))
    return [ranks[start:stop] for start, stop in pairwise(borders) if start < stop]
