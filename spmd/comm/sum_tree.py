"""The binary tree in which the peers' parts are added, and the steps in which they climb it.

A node is a range of peers. Its value is the sum of its two halves' values, encoded for the wire.
The tree depends only on the number of peers, so every way to climb it gives the same bits.
"""

from functools import cache
from itertools import chain, pairwise, zip_longest
from typing import NamedTuple


class Subtree(NamedTuple):
    peers: range
    levels: tuple[int, ...]  # how many levels of the tree each step takes, from the top down

    @property
    def children(self) -> tuple["Subtree", ...]:
        """The subtrees whose values one step adds up."""
        return _children(self)

    def child_with(self, peer: int) -> "Subtree":
        return _child_of_each(self)[peer]

    def share(self, peer: int, blocks: int) -> range:
        """Returns the peer's blocks, where this subtree's value is scattered among its peers."""
        place, count = _places(self)[peer], len(self.peers)
        return range(blocks * place // count, blocks * (place + 1) // count)


def steps_of(peer: int, peers: int, trips: int | None) -> list[Subtree]:
    """Returns the subtrees that a peer helps to add up, smallest first.

    There are at most `trips`. With None, there is one for each level of the tree.
    """
    depth = (peers - 1).bit_length()
    levels = tuple(map(len, even_parts(range(depth), min(trips or depth, depth))))
    subtree, steps = Subtree(range(peers), levels), []
    while len(subtree.peers) > 1:
        steps.append(subtree)
        subtree = subtree.child_with(peer)
    return steps[::-1]


def halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def even_parts(whole: range, count: int) -> list[range]:
    borders = (whole.start + len(whole) * n // max(count, 1) for n in range(count + 1))
    return [range(start, stop) for start, stop in pairwise(borders)]


@cache
def _children(subtree: Subtree) -> tuple[Subtree, ...]:
    nodes = [subtree.peers]
    for _ in range(subtree.levels[0]):
        nodes = [half for node in nodes for half in halves(node) if half]
    return tuple(Subtree(node, subtree.levels[1:]) for node in nodes)


@cache
def _child_of_each(subtree: Subtree) -> dict[int, Subtree]:
    return {peer: child for child in subtree.children for peer in child.peers}


@cache
def _places(subtree: Subtree) -> dict[int, int]:
    """The children's peers take turns, so that a share lies mostly within the one before it."""
    if len(subtree.peers) == 1:
        return {subtree.peers[0]: 0}
    in_turns = chain(*zip_longest(*map(_places, subtree.children)))
    return {peer: n for n, peer in enumerate(peer for peer in in_turns if peer is not None)}
