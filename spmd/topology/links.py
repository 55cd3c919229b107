"""The links between hosts, as measured or described, and a ring order that suits them."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from msgspec import field
from msgspec.structs import astuple
from numpy.typing import NDArray

from spmd.record import Record

SMALL_BYTES = 2500  # about the size of one token's all-reduce
FRAMING = 0.94  # the fraction of a link's bits that Ethernet, IP and TCP leave for payload
LATENCY_US, MESSAGE_US = 100, 40  # that are assumed of a link that has not been measured


class Link(NamedTuple):
    latency: float  # seconds for a message of one byte, from call to call
    small: float  # seconds for a message of SMALL_BYTES
    bytes_per_s: float
    message: float  # seconds of a host's processor, to send one message and to receive one

    @classmethod
    def rated(
        cls,
        bits_per_s: float = 1e9,
        latency_us: float = LATENCY_US,
        message_us: float | None = None,
    ) -> "Link":
        rate, latency = bits_per_s / 8 * FRAMING, latency_us / 1e6
        message = (message_us or min(MESSAGE_US, latency_us)) / 1e6
        return cls(latency, latency + SMALL_BYTES / rate, rate, message)

    def seconds(self, size: float) -> float:
        """Returns the time of one message, if the link is idle."""
        rise = (self.small - self.latency) * min(size / SMALL_BYTES, 1)
        return self.latency + rise + max(size - SMALL_BYTES, 0) / self.bytes_per_s


def slowest(links: NDArray[np.float64]) -> Link:
    """Returns the worst of each field between any two hosts."""
    latency, small, rate, message = links[~np.eye(len(links), dtype=bool)].T
    return Link(*map(float, (latency.max(), small.max(), rate.min(), message.max())))


class Links(Record, frozen=True):
    """Each table is indexed [from][to], with zeros on the diagonal."""

    latency_us: list[list[float]]  # half a round trip
    small_us: list[list[float]]  # for a message of SMALL_BYTES on an idle link
    megabytes_per_s: list[list[float]]
    message_us: list[list[float]] = field(default_factory=list)  # old baselines lack it

    def between(self, hosts: Sequence[int]) -> "Links":
        """Returns the links among some of the hosts, in the given order."""
        return Links(*([[table[i][j] for j in hosts] for i in hosts] for table in astuple(self)))

    def as_array(self) -> NDArray[np.float64]:
        """Returns [from, to, the fields of a Link]."""
        fields: NDArray[np.float64] = np.stack(astuple(self), axis=2) * [1e-6, 1e-6, 1e6, 1e-6]
        return fields


def order_ring(links: Links) -> tuple[int, ...]:
    """Returns a ring order that avoids slow links. Links within a factor of two count as equal."""
    rates = np.array(links.megabytes_per_s) + np.eye(len(links.latency_us))
    micros = np.array(links.latency_us) + 60_000 / rates  # for a message of usual size
    micros = np.maximum(micros, micros.T)
    best = micros[~np.eye(len(micros), dtype=bool)].min(initial=np.inf)
    # A ring runs at the pace of its slowest link, so one bad link outweighs many middling ones.
    doublings = np.floor(np.log2(np.maximum(micros / best, 1)))
    return _shorten(16.0**doublings)


def _shorten(costs: NDArray[np.float64]) -> tuple[int, ...]:
    """Returns a cheap tour, found by nearest neighbours and improved by 2-opt."""
    tour, rest = [0], list(range(1, len(costs)))
    while rest:
        tour.append(rest.pop(int(costs[tour[-1], rest].argmin())))
    cost, has_improved = costs.tolist(), True
    while has_improved:
        has_improved = False
        for i, j in combinations(range(1, len(tour)), 2):
            a, b, c, d = tour[i - 1], tour[i], tour[j], tour[(j + 1) % len(tour)]
            if cost[a][c] + cost[b][d] < cost[a][b] + cost[c][d]:
                tour[i : j + 1], has_improved = reversed(tour[i : j + 1]), True
    return tuple(tour)
