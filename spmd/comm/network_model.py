"""The network model of the planner and the tuner: LogGP, played on the real algorithms.

A message takes a link's latency, costs processor time at both ends, and queues for its bytes on
the sender's link and on the receiver's. To stay quick at any size, the model plays only the first
peer's script and the last's, and supposes that their partners keep pace with them.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from spmd.comm.algorithms import ALL_GATHERS, ALL_REDUCES, CHUNKS, Kind, Peers, all_to_all_columns
from spmd.comm.wire import Wire
from spmd.distributed.tree import TreeNode
from spmd.kernels.formats import Bytes
from spmd.partition import even_borders
from spmd.topology.links import Link

HEADER_BYTES = 100  # of MPI, TCP and Ethernet
CODEC_SECONDS = 0.6e-9  # for one core to quantise or expand a value
COPY_SECONDS = 0.2e-9  # the same, where the wire is f32
RELAY_SECONDS = 300e-6  # Python's part of passing a message on, in caches that a step has emptied


class Cost(NamedTuple):
    """What a script costs one peer."""

    seconds: float = 0
    working: float = 0  # the part of that in which its processor is not just waiting
    sent: int = 0  # bytes
    received: int = 0


class Playback:
    """Stands in for one peer's `Script`, and keeps the time at which each call would return."""

    def __init__(self, link: Link) -> None:
        self._link, self._overhead = link, link.message / 2  # at each end
        self._now = self._working = self._delivered = 0.0
        self._sent_until = self._received_until = 0.0  # when each direction of the link is free
        self._sent = self._received = 0
        self._departures = deque[float]()  # of the latest step's messages
        self._posts: list[tuple[int, float]] = []  # each receive's size and time
        self._open: dict[int, None] = {}

    def stage(self, name: str, *shape: int) -> Bytes:
        return placeholder(*shape)

    def send(self, rank: int, data: Bytes) -> list[int]:
        if size := data.nbytes:
            self._work(self._overhead)
            departure = max(self._now, self._sent_until)
            self._departures.append(departure)
            self._sent_until, self._sent = departure + self._on_link(size), self._sent + size
            self._delivered = departure + self._in_flight(size) + self._overhead
        return []

    def receive(self, rank: int, data: Bytes) -> list[int]:
        self._departures.clear()  # every step posts its receives first
        if not data.size:
            return []
        self._open[request := len(self._posts)] = None
        self._posts.append((data.nbytes, self._now))
        return [request]

    def wait(self, requests: Iterable[int]) -> None:
        """The nth message that a step waits for left its sender when our own nth did."""
        for request in [each for each in requests if each in self._open]:
            del self._open[request]
            size, posted = self._posts[request]
            departure = self._departures.popleft() if self._departures else posted + self._overhead
            queued = self._received_until + self._on_link(size)
            self._received_until = max(departure + self._in_flight(size), queued)
            self._now, self._received = max(self._now, self._received_until), self._received + size
            self._work(self._overhead)

    def wait_all(self) -> None:
        self.wait(self._open)

    def encode(self, x: Bytes, out: Bytes, wire: Wire) -> None:
        self._convert(out, wire)

    def decode(self, data: Bytes, x: Bytes, wire: Wire) -> None:
        self._convert(data, wire)

    def add(self, first: Bytes, second: Bytes, out: Bytes, wire: Wire) -> None:
        self._convert(first, wire)
        self._convert(second, wire)

    def finish(self) -> Cost:
        """Returns the cost once all that this peer has sent has been received too."""
        self.wait_all()
        return Cost(max(self._now, self._delivered), self._working, self._sent, self._received)

    def _convert(self, data: Bytes, wire: Wire) -> None:
        values = data.nbytes // wire.block_bytes * wire.values
        self._work(values * (COPY_SECONDS if wire == wire.plain else CODEC_SECONDS))

    def _work(self, seconds: float) -> None:
        self._now, self._working = self._now + seconds, self._working + seconds

    def _on_link(self, size: int) -> float:
        return (size + HEADER_BYTES) / self._link.bytes_per_s

    def _in_flight(self, size: int) -> float:
        """A link's latency is measured from call to call, and so includes both overheads."""
        return max(self._link.seconds(size) - self._link.message, 0)


def placeholder(*shape: int) -> Bytes:
    """Returns an array that takes no memory."""
    return np.ndarray(shape, np.uint8, b"\0", strides=(0,) * len(shape))


class Forecast(NamedTuple):
    algorithm: str
    first: Cost
    last: Cost

    @property
    def slowest(self) -> Cost:
        return max(self.first, self.last)


class Network(NamedTuple):
    """Peers on a switch."""

    peers: int
    link: Link

    def forecast(
        self, kind: Kind, algorithm: str, wire: Wire, size: int, chunk: int = CHUNKS[0]
    ) -> Forecast:
        """`size` is the bytes on the wire of the whole result."""
        ends = (_play(self, me, kind, algorithm, wire, size, chunk) for me in (0, self.peers - 1))
        return Forecast(algorithm, *ends)

    def fastest(self, kind: Kind, algorithms: Sequence[str], wire: Wire, size: int) -> Forecast:
        best = self.forecast(kind, algorithms[0], wire, size)
        for name in algorithms[1:]:
            # Most lose on their first peer already.
            if _play(self, 0, kind, name, wire, size, CHUNKS[0]) < best.slowest:
                best = min(best, self.forecast(kind, name, wire, size), key=attrgetter("slowest"))
        return best

    def all_to_all(self, wire: Wire, sent: int, received: int) -> Cost:
        """Returns the cost of sending each peer so many values, and receiving so many from each."""
        script, everyone = Playback(self.link), tuple(range(self.peers))
        to, back = ([placeholder(1, 4 * values)] * self.peers for values in (sent, received))
        all_to_all_columns(script, Peers(everyone, 0, everyone), to, back, wire)
        return script.finish()

    def relay_seconds(self, size: int) -> float:
        """Returns the time for a message to pass down the tree of all peers, or up it."""
        seconds, subtree = 0.0, list(range(self.peers))
        while len(subtree) > 1:
            node, script = TreeNode.of(subtree[0], subtree), Playback(self.link)
            for child in node.children:
                script.send(child, placeholder(size))
            seconds, subtree = seconds + script.finish().seconds, list(node.subtrees[-1])
            seconds += RELAY_SECONDS
        return seconds


@lru_cache(1 << 14)
def _play(
    network: Network, me: int, kind: Kind, algorithm: str, wire: Wire, size: int, chunk: int
) -> Cost:
    script, everyone = Playback(network.link), tuple(range(network.peers))
    peers = Peers(everyone, me, everyone)
    if kind == "allreduce":
        x = placeholder(size // wire.block_bytes, wire.plain.block_bytes)
        ALL_REDUCES[algorithm](script, peers, x, wire, chunk // wire.block_bytes)
    else:
        borders = even_borders(size, network.peers)
        ALL_GATHERS[algorithm](script, peers, placeholder(size), borders, chunk)
    return script.finish()
