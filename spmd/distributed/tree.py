"""A tree over ranks, so that no rank's messages in a step grow in number with the job."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from spmd.partition import even_borders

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
    below = ranks[1:]
    return [below[a:b] for a, b in pairwise(even_borders(len(below), FAN_OUT)) if a < b]
