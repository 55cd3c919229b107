"""A simple model of the time that messages and all-reduces take on a link."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.topology.links import SMALL_BYTES, Links

FRAMING = 0.94  # the fraction of a link's bits that Ethernet, IP and TCP leave for payload
MESSAGE_SECONDS = 12e-6  # that a host's processor spends on one message
OVERLAP_FRACTION = 0.75  # the fraction of a prefill's waits for the link that compute can overlap
CORE_BYTES_PER_S = 125e6  # at this rate TCP keeps a slow core busy, so nothing overlaps


class Link(NamedTuple):
    latency: float  # in seconds
    small: float  # seconds for a message of SMALL_BYTES
    bytes_per_s: float

    @classmethod
    def rated(cls, bits_per_s: float = 1e9, latency: float = 100e-6) -> "Link":
        rate = bits_per_s / 8 * FRAMING
        return cls(latency, latency + SMALL_BYTES / rate, rate)

    def seconds(self, size: float) -> float:
        rise = (self.small - self.latency) * min(size / SMALL_BYTES, 1)
        return self.latency + rise + max(size - SMALL_BYTES, 0) / self.bytes_per_s

    @property
    def waiting(self) -> float:
        """The part of a transfer's time in which the processor is free."""
        return max(1 - self.bytes_per_s / CORE_BYTES_PER_S, 0)


class AllReduceCost(NamedTuple):
    seconds: float
    sent: float  # bytes, by each peer
    algorithm: str


def as_measured(links: Links) -> NDArray[np.float64]:
    """Returns a survey as [from, to, the fields of a Link]."""
    fields = np.stack([links.latency_us, links.small_us, links.megabytes_per_s], axis=2)
    scaled: NDArray[np.float64] = fields * [1e-6, 1e-6, 1e6]
    return scaled


def slowest(links: NDArray[np.float64]) -> Link:
    """Returns the worst of each field between any two hosts."""
    latency, small, rate = links[~np.eye(len(links), dtype=bool)].T
    return Link(float(latency.max()), float(small.max()), float(rate.min()))


def all_reduce_cost(peers: int, link: Link, size: float) -> AllReduceCost:
    """Returns the cost of an all-reduce of `size` bytes, by the faster of two algorithms."""
    whole, part = size * (peers - 1), size * (peers - 1) / peers
    exchange = AllReduceCost(exchange_seconds(peers, link, whole), whole, "exchange")
    return min(
        exchange, AllReduceCost(2 * exchange_seconds(peers, link, part), 2 * part, "scatter")
    )


def exchange_seconds(peers: int, link: Link, load: float) -> float:
    """Returns the seconds for every peer to send `load` bytes, divided among the others."""
    if peers <= 1:
        return 0
    return link.seconds(load) + (peers - 1) * min(MESSAGE_SECONDS, link.latency)
