"""Collectives between peers, written as scripts.

Every all-reduce here but `ring` computes the sum that sum_tree.py defines. So the choice among
them never changes a bit.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

from spmd.comm.sum_tree import Schedule, Subtree, halves, steps_of
from spmd.comm.wire import Wire
from spmd.kernels.formats import Bytes
from spmd.partition import even_parts

Kind = Literal["allreduce", "allgather"]
CHUNKS = (60_000, 15_000, 480_000)  # Open MPI's TCP sends up to 64 kB without a handshake


class ScriptLike(Protocol):
    """What an algorithm writes to: a `Script` to run it, or the network model to price it."""

    def stage(self, name: str, *shape: int) -> Bytes: ...
    def send(self, rank: int, data: Bytes) -> list[int]: ...
    def receive(self, rank: int, data: Bytes) -> list[int]: ...
    def wait(self, requests: Iterable[int]) -> None: ...
    def wait_all(self) -> None: ...
    def encode(self, x: Bytes, out: Bytes, wire: Wire) -> None: ...
    def decode(self, data: Bytes, x: Bytes, wire: Wire) -> None: ...
    def add(self, first: Bytes, second: Bytes, out: Bytes, wire: Wire) -> None: ...


class Peers(NamedTuple):
    """`me` and `ring` are indexes into `ranks`."""

    ranks: tuple[int, ...]
    me: int
    ring: tuple[int, ...]

    @property
    def others(self) -> list[int]:
        """The other peers in ring order, so that not all peers send to the same one at once."""
        at = self.ring.index(self.me)
        return [*self.ring[at + 1 :], *self.ring[:at]]


# It takes the data, where each peer's piece starts and the last ends, and a message's most items.
AllGather = Callable[[ScriptLike, Peers, Bytes, Sequence[int], int], None]
# It takes the data as [blocks, bytes], and the most blocks to put in one message.
AllReduce = Callable[[ScriptLike, Peers, Bytes, Wire, int], None]
# The items that one peer sends to another, in the step that adds up a subtree.
Flow = Callable[[Subtree, int, int], range]


def cut(whole: range, max_size: int) -> list[slice]:
    """Returns as few slices as `max_size` allows, of near-equal length."""
    parts = even_parts(whole, -(-len(whole) // max_size))
    return [slice(part.start, part.stop) for part in parts]


def messages(data: Bytes, max_size: int) -> list[Bytes]:
    return [data[chunk] for chunk in cut(range(len(data)), max_size)]


def all_to_all(
    script: ScriptLike,
    peers: Peers,
    outgoing: Sequence[Sequence[Bytes]],
    incoming: Sequence[Sequence[Bytes]],
) -> None:
    """Sends each peer its messages in `outgoing`, and receives its messages in `incoming`."""
    for other in peers.others:
        for message in incoming[other]:
            script.receive(peers.ranks[other], message)
    for other in peers.others:
        for message in outgoing[other]:
            script.send(peers.ranks[other], message)
    script.wait_all()


def all_to_all_columns(
    script: ScriptLike, peers: Peers, sent: Sequence[Bytes], received: Sequence[Bytes], wire: Wire
) -> None:
    """Takes rows of floats for each peer, and room for those from each. All go through the wire."""

    def staged(name: str, floats: Bytes) -> Bytes:
        return script.stage(name, len(floats), wire.size(floats.shape[1] // 4))

    outgoing = [staged(f"to {n}", floats) for n, floats in enumerate(sent)]
    incoming = [staged(f"from {n}", floats) for n, floats in enumerate(received)]
    incoming[peers.me] = outgoing[peers.me]
    for floats, data in zip(sent, outgoing, strict=True):
        script.encode(floats, data, wire)
    sides = (
        [messages(data.reshape(-1), CHUNKS[0]) for data in side] for side in (outgoing, incoming)
    )
    all_to_all(script, peers, *sides)
    for data, floats in zip(incoming, received, strict=True):
        script.decode(data, floats, wire)


def all_gather_doubling(
    script: ScriptLike,
    peers: Peers,
    data: Bytes,
    borders: Sequence[int],
    chunk: int,
    trips: int | None = None,
) -> None:
    """Recursive doubling: in each step, peers swap all that they have gathered so far."""

    def flow(step: Subtree, sender: int, receiver: int) -> range:
        owners = step.child_with(sender).peers
        is_sent = step.are_partners(sender, receiver)
        return range(borders[owners.start], borders[owners.stop]) if is_sent else range(0)

    for step in steps_of(peers.me, len(peers.ranks), Schedule(trips)):
        _swap(script, peers, step, data, flow, chunk)


def all_gather_ring(
    script: ScriptLike, peers: Peers, data: Bytes, borders: Sequence[int], chunk: int
) -> None:
    """Each message is passed on round the ring as soon as it has come."""
    pieces, others = [messages(data[a:b], chunk) for a, b in pairwise(borders)], peers.others
    before, after = peers.ranks[others[-1]], peers.ranks[others[0]]
    arrivals = [
        (owner, message, script.receive(before, message))
        for owner in reversed(others)
        for message in pieces[owner]
    ]
    for message in pieces[peers.me]:
        script.send(after, message)
    for owner, message, request in arrivals:
        script.wait(request)
        if owner != others[0]:
            script.send(after, message)


def butterfly(
    script: ScriptLike,
    peers: Peers,
    x: Bytes,
    wire: Wire,
    chunk: int,
    schedule: Schedule,
    share: Callable[[Subtree, int, int], range] = Subtree.share,
    in_step: bool = False,
) -> None:
    """Climbs the tree, and then gathers the shares by the halving steps' mirror image.

    If `in_step`, a link carries one stream at a time, so that no queue builds.
    """

    def flow(step: Subtree, sender: int, receiver: int) -> range:
        if not step.are_partners(sender, receiver):
            return range(0)
        held, wanted = share(step.child_with(sender), sender, len(x)), share(step, receiver, len(x))
        return range(max(held.start, wanted.start), min(held.stop, wanted.stop))

    steps = steps_of(peers.me, len(peers.ranks), schedule)
    sums = script.stage("sums", len(steps) + 1, len(x), wire.block_bytes)
    script.encode(x, sums[0], wire)
    for step, (own, out) in zip(steps, pairwise(sums), strict=True):
        wanted = share(step, peers.me, len(x))
        parts = _bring_parts(script, peers, step, own, wanted, flow, chunk, in_step)
        own_part = parts[step.child_with(peers.me).peers]
        _add_up(script, step.peers, parts, own_part, wire, out[wanted.start : wanted.stop])
    for step in (step for step in reversed(steps) if step.is_scattered):
        if in_step:
            borders = [0, *(share(step, peer, len(x)).stop for peer in step.peers)]
            all_gather_ring(script, peers, sums[-1], borders, chunk)
        else:
            _swap(script, peers, step, sums[-1], lambda step, a, b: flow(step, b, a), chunk)
    script.decode(sums[-1], x, wire)


def ring(script: ScriptLike, peers: Peers, x: Bytes, wire: Wire, chunk: int) -> None:
    """NCCL's ring all-reduce. Partial sums go round the ring, and are quantised at every hop."""
    arrived, own, total = script.stage("parts", 3, len(x), wire.block_bytes)
    shares, others = even_parts(range(len(x)), len(peers.ranks)), peers.others
    owned = [cut(share, chunk) for share in shares]
    before, after = peers.ranks[others[-1]], peers.ranks[others[0]]
    first, *later = *reversed(others), peers.me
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
        script.add(arrived[part], own[part], (total if owner == peers.me else own)[part], wire)
        if owner != peers.me:
            script.send(after, own[part])
    all_gather_ring(script, peers, total, [0, *(share.stop for share in shares)], chunk)
    script.decode(total, x, wire)


def _bring_parts(
    script: ScriptLike,
    peers: Peers,
    step: Subtree,
    own: Bytes,
    wanted: range,
    flow: Flow,
    chunk: int,
    in_step: bool,
) -> dict[range, Bytes]:
    """Returns the wanted blocks of each child's value, while sending others what they want."""
    me, nodes = peers.me, [child.peers for child in step.children]
    memory = script.stage("parts", len(nodes), len(wanted), own.shape[1])
    parts = dict(zip(nodes, memory, strict=True))
    parts[step.child_with(me).peers] = own[wanted.start : wanted.stop]
    others, arrivals = [other for other in peers.others if other in step.peers], []
    for other in reversed(others):
        blocks, part = flow(step, other, me), parts[step.child_with(other).peers]
        incoming = messages(part[blocks.start - wanted.start :][: len(blocks)], chunk)
        arrivals.append([script.receive(peers.ranks[other], each) for each in incoming])
    for hop, other in enumerate(others):
        for n, piece in enumerate(cut(flow(step, me, other), chunk)):
            if in_step and hop and n < len(arrivals[hop - 1]):
                script.wait(arrivals[hop - 1][n])
            script.send(peers.ranks[other], own[piece])
    script.wait(request for each in arrivals for message in each for request in message)
    return parts


def _add_up(
    script: ScriptLike,
    node: range,
    parts: dict[range, Bytes],
    own: Bytes,
    wire: Wire,
    out: Bytes | None = None,
) -> Bytes:
    """Returns a node's value. Sums overwrite what has arrived, since `own` may still be sent."""
    if node in parts:
        return parts[node]
    first, second = (_add_up(script, half, parts, own, wire) for half in halves(node))
    if out is None:
        out = second if first is own else first
    script.add(first, second, out, wire)
    return out


def _swap(
    script: ScriptLike, peers: Peers, step: Subtree, data: Bytes, flow: Flow, chunk: int
) -> None:
    """Sends and receives parts of `data` among the peers of one step."""

    def between(sender: int, receiver: int) -> list[Bytes]:
        is_in_step = sender in step.peers and receiver in step.peers
        items = flow(step, sender, receiver) if is_in_step else range(0)
        return [data[part] for part in cut(items, chunk)]

    everyone = range(len(peers.ranks))
    outgoing = [between(peers.me, other) for other in everyone]
    all_to_all(script, peers, outgoing, [between(other, peers.me) for other in everyone])


def _all_on_first(subtree: Subtree, peer: int, blocks: int) -> range:
    return range(blocks if peer == subtree.peers[0] else 0)


# Those that send less come first.
ALL_REDUCES: dict[str, AllReduce] = {
    "scatter": partial(butterfly, schedule=Schedule(1, 1)),
    "scatter-ring": partial(butterfly, schedule=Schedule(1, 1), in_step=True),
    "scatter-grid": partial(butterfly, schedule=Schedule(2, 2)),
    "halving": partial(butterfly, schedule=Schedule(None, None)),
    "ring": ring,
    "star": partial(butterfly, schedule=Schedule(1, 1), share=_all_on_first),
    "halving-doubling": partial(butterfly, schedule=Schedule(None, 1)),
    "doubling": partial(butterfly, schedule=Schedule(None, 0)),
    "grid": partial(butterfly, schedule=Schedule(2, 0)),
    "exchange": partial(butterfly, schedule=Schedule(1, 0)),
}
ALL_GATHERS: dict[str, AllGather] = {
    "direct": partial(all_gather_doubling, trips=1),
    "ring": all_gather_ring,
    "doubling": all_gather_doubling,
}
ALGORITHMS: dict[str, dict[Kind, tuple[str, ...]]] = {  # by `--collectives`
    "auto": {
        "allreduce": tuple(name for name in ALL_REDUCES if name != "ring"),
        "allgather": tuple(ALL_GATHERS),
    },
    "direct": {"allreduce": ("scatter", "star", "exchange"), "allgather": ("direct",)},
    "ring": {"allreduce": ("ring",), "allgather": ("ring",)},
}
