"""The binary tree in which the peers' parts are added, and the steps in which they climb it.

A node is a range of peers. Its value is the sum of its two halves' values, encoded for the wire.
The tree depends only on the number of peers, so every way to climb it gives the same bits.
"""

from functools import cache
from itertools import chain, zip_longest
from typing import NamedTuple

from spmd.partition import even_parts


class Schedule(NamedTuple):
    """A way to climb the tree. None is as many steps as there can be."""

    steps: int | None = None  # at most one for each level of the tree
    # The lowest steps leave each peer only a share of their sum, as recursive halving does. The
    # others leave it all that it had a share of, as recursive doubling does.
    halving_steps: int | None = 0


class Subtree(NamedTuple):
    peers: range
    levels: tuple[int, ...]  # how many levels of the tree each step takes, from the top down
    halving_steps: int

    @property
    def is_scattered(self) -> bool:
        """Whether its peers together hold just one copy of its value."""
        return len(self.levels) <= self.halving_steps

    @property
    def children(self) -> tuple["Subtree", ...]:
        """The subtrees whose values one step adds up."""
        return _children(self)

    def child_with(self, peer: int) -> "Subtree":
        return _child_of_each(self)[peer]

    def share(self, peer: int, blocks: int) -> range:
        """Returns the blocks of this subtree's value that a peer holds."""
        holder = _holders(self)[peer]
        start, stop = (blocks * (holder.place + n) // holder.places for n in (0, 1))
        return range(start, stop)

    def are_partners(self, sender: int, receiver: int) -> bool:
        """A peer hears from one copy of each child's value: the one at its own copy's place."""
        senders, receivers = (_holders(self.child_with(peer)) for peer in (sender, receiver))
        return senders[sender].copy == receivers[receiver].copy % senders[sender].copies


class _Holder(NamedTuple):
    """Which copy of a subtree's value a peer helps to hold, and which part of that."""

    copy: int
    copies: int
    place: int
    places: int


def steps_of(peer: int, peers: int, schedule: Schedule) -> list[Subtree]:
    """Returns the subtrees that a peer helps to add up, smallest first."""
    depth = (peers - 1).bit_length()
    levels = tuple(map(len, even_parts(range(depth), min(schedule.steps or depth, depth))))
    halving_steps = depth if schedule.halving_steps is None else schedule.halving_steps
    subtree, steps = Subtree(range(peers), levels, halving_steps), []
    while len(subtree.peers) > 1:
        steps.append(subtree)
        subtree = subtree.child_with(peer)
    return steps[::-1]


def halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


@cache
def _children(subtree: Subtree) -> tuple[Subtree, ...]:
    nodes = [subtree.peers]
    for _ in range(subtree.levels[0]):
        nodes = [half for node in nodes for half in halves(node) if half]
    return tuple(subtree._replace(peers=node, levels=subtree.levels[1:]) for node in nodes)


@cache
def _child_of_each(subtree: Subtree) -> dict[int, Subtree]:
    return {peer: child for child in subtree.children for peer in child.peers}


@cache
def _holders(subtree: Subtree) -> dict[int, _Holder]:
    copies = _copies(subtree)
    return {
        peer: _Holder(copy, len(copies), place, len(peers))
        for copy, peers in enumerate(copies)
        for place, peer in enumerate(peers)
    }


def _copies(subtree: Subtree) -> list[list[int]]:
    """Returns the peers that hold each copy of its value, in the order of their shares."""
    if len(subtree.peers) == 1:
        return [list(subtree.peers)]
    below = [copy for child in subtree.children for copy in _copies(child)]
    if not subtree.is_scattered:
        return below
    # The children's peers take turns, so that a share lies mostly within the one before it.
    return [[peer for peer in chain(*zip_longest(*below)) if peer is not None]]
