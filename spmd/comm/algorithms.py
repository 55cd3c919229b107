"""Collectives between peers, written as scripts.

Every all-reduce here but `ring` computes one function: encode each peer's part, sum them in the
peers' order, and encode the sum. So the choice among them never changes a bit.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

from spmd.comm.script import Script
from spmd.comm.wire import Wire
from spmd.kernels.formats import Bytes


class Peers(NamedTuple):
    """`me` and `ring` are indexes into `ranks`."""

    ranks: tuple[int, ...]
    me: int
    ring: tuple[int, ...]

    @property
    def others(self) -> list[int]:
        """The other peers in ring order, so that not all peers send to the same one at once."""
        return [self.around(steps) for steps in range(1, len(self.ranks))]

    def around(self, steps: int) -> int:
        return self.ring[(self.ring.index(self.me) + steps) % len(self.ring)]


Pieces = Sequence[Sequence[Bytes]]  # for each peer, its data cut into messages
AllGather = Callable[[Script, Peers, Pieces], None]
# It takes the data as [blocks, bytes], and the most blocks to put in one message.
AllReduce = Callable[[Script, Peers, Bytes, Wire, int], None]


def cut(whole: range, max_size: int) -> list[slice]:
    """Returns as few slices as `max_size` allows, of near-equal length."""
    return [slice(part.start, part.stop) for part in _even(whole, -(-len(whole) // max_size))]


def messages(data: Bytes, max_size: int) -> list[Bytes]:
    return [data[chunk] for chunk in cut(range(len(data)), max_size)]


def all_to_all(script: Script, peers: Peers, outgoing: Pieces, incoming: Pieces) -> None:
    """Sends each peer its entry of `outgoing`, and receives its entry of `incoming`."""
    for other in peers.others:
        for message in incoming[other]:
            script.receive(peers.ranks[other], message)
    for other in peers.others:
        for message in outgoing[other]:
            script.send(peers.ranks[other], message)
    script.wait_all()


def all_gather_direct(script: Script, peers: Peers, pieces: Pieces) -> None:
    """Each peer sends its piece to every other."""
    all_to_all(script, peers, [pieces[peers.me]] * len(pieces), pieces)


def all_gather_ring(script: Script, peers: Peers, pieces: Pieces) -> None:
    """Each message is passed on round the ring as soon as it has come."""
    before, after = peers.ranks[peers.around(-1)], peers.ranks[peers.around(1)]
    arrivals = [
        (owner, message, script.receive(before, message))
        for owner in reversed(peers.others)
        for message in pieces[owner]
    ]
    for message in pieces[peers.me]:
        script.send(after, message)
    for owner, message, request in arrivals:
        script.wait(request)
        if owner != peers.around(1):
            script.send(after, message)


def exchange(script: Script, peers: Peers, x: Bytes, wire: Wire, chunk: int) -> None:
    """Every peer sends all its data to every other. That takes one trip, but the most bytes."""
    total = script.stage("total", len(x), wire.block_bytes)
    _reduce_scatter(script, peers, x, wire, [cut(range(len(x)), chunk)] * len(peers.ranks), total)
    script.decode(total, x, wire)


def scatter(
    script: Script,
    peers: Peers,
    x: Bytes,
    wire: Wire,
    chunk: int,
    all_gather: AllGather = all_gather_direct,
    owners: int | None = None,
) -> None:
    """AllA reduce-scatter and then an all-gather. That takes two trips, but the fewest bytes."""
    total, count = script.stage("total", len(x), wire.block_bytes), len(peers.ranks)
    owned = [cut(part, chunk) for part in _even(range(len(x)), owners or count)]
    owned += [[]] * (count - len(owned))
    _reduce_scatter(script, peers, x, wire, owned, total, is_paced=all_gather is all_gather_ring)
    all_gather(script, peers, [[total[part] for part in parts] for parts in owned])
    script.decode(total, x, wire)


def ring(script: Script, peers: Peers, x: Bytes, wire: Wire, chunk: int) -> None:
    """NCCL's ring all-reduce. Partial sums go round the ring, and are quantised at every hop."""
    arrived, own = parts = script.stage("parts", 2, len(x), wire.block_bytes)
    total = script.stage("total", len(x), wire.block_bytes)
    owned = [cut(part, chunk) for part in _even(range(len(x)), len(peers.ranks))]
    before, after = peers.ranks[peers.around(-1)], peers.ranks[peers.around(1)]
    first, *later = *reversed(peers.others), peers.me
    arrivals = [
        (owner, part, script.receive(before, arrived[part]))
        for owner in later
        for part in owned[owner]
    ]
    for part in owned[first]:
        script.encode(x[part], own[part], wire)
        script.send(after, own[part])
    for owner, part, request in arrivals:
        script.encode(x[part], own[part], wire)
        script.wait(request)
        script.convert(parts[:, part], wire, (total if owner == peers.me else own)[part], wire)
        if owner != peers.me:
            script.send(after, own[part])
    all_gather_ring(script, peers, [[total[part] for part in parts] for parts in owned])
    script.decode(total, x, wire)


def _reduce_scatter(
    script: Script,
    peers: Peers,
    x: Bytes,
    wire: Wire,
    owned: list[list[slice]],
    total: Bytes,
    is_paced: bool = False,
) -> None:
    """Each peer gets everybody's part of the blocks that it owns, and sums them into `total`.

    If paced, peers keep in step, so that a link carries one stream at a time and no queue builds.
    """
    parts = script.stage("parts", len(peers.ranks), len(x), wire.block_bytes)
    arrivals = [
        [script.receive(peers.ranks[other], parts[other, part]) for other in peers.others[::-1]]
        for part in owned[peers.me]
    ]
    encoded = set()
    for hop, owner in enumerate((*peers.others, peers.me)):
        for n, part in enumerate(owned[owner]):
            if part.start not in encoded:
                script.encode(x[part], parts[peers.me, part], wire)
                encoded.add(part.start)
            if is_paced and hop and n < len(arrivals):
                script.wait(arrivals[n][hop - 1])
            if owner != peers.me:
                script.send(peers.ranks[owner], parts[peers.me, part])
    for part, requests in zip(owned[peers.me], arrivals, strict=True):
        script.wait(chain(*requests))
        script.convert(parts[:, part], wire, total[part], wire)


def _even(whole: range, count: int) -> list[range]:
    borders = (whole.start + len(whole) * n // max(count, 1) for n in range(count + 1))
    return [range(start, stop) for start, stop in pairwise(borders)]


# Those that send less come first.
ALL_REDUCES: dict[str, AllReduce] = {
    "scatter": scatter,
    "scatter-ring": partial(scatter, all_gather=all_gather_ring),
    "ring": ring,
    "star": partial(scatter, owners=1),  # the fewest messages
    "exchange": exchange,
}
ALL_GATHERS: dict[str, AllGather] = {"direct": all_gather_direct, "ring": all_gather_ring}
