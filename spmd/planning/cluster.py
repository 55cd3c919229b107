"""Machines as the planner sees them, whether they were measured or described."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.comm.links import SMALL_BYTES, Links

FRAMING = 0.94  # of a link's bits, what Ethernet, IP and TCP leave for payload


class Speeds(NamedTuple):
    """Of one rank, with all of its threads. The defaults are those of a modest board."""

    read_bytes_per_s: float = 15e9  # weights, as a decoded token reads them
    int8_ops_per_s: float = 200e9
    float_ops_per_s: float = 80e9
    stalled: float = 0.0  # the part of the time that other programs have its cores, in long turns


class Host(NamedTuple):
    name: str
    memory: float  # bytes that its ranks may use
    cores: int


class Rank(NamedTuple):
    host: int
    threads: int
    speeds: Speeds = Speeds()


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


WITHIN_HOST = Link(1e-6, 1.5e-6, 8e9)


@dataclass(frozen=True, eq=False)
class Cluster:
    hosts: Sequence[Host]
    ranks: Sequence[Rank]
    links: NDArray[np.float64]  # [from, to, the fields of a Link]

    def slowest_link(self, hosts: Sequence[int]) -> Link:
        if len(hosts) < 2:
            return WITHIN_HOST
        among = self.links[np.ix_(hosts, hosts)][~np.eye(len(hosts), dtype=bool)]
        latency, small, _ = among.max(axis=0).tolist()
        return Link(latency, small, float(among[:, 2].min()))

    @cached_property
    def typical_links(self) -> list[Link]:
        """Each host's median link to the others."""
        count = len(self.hosts)
        if count == 1:
            return [WITHIN_HOST]
        others = self.links[~np.eye(count, dtype=bool)].reshape(count, count - 1, -1)
        return [Link(*fields) for fields in np.median(others, axis=1).tolist()]


def through_a_switch(ports: Sequence[Link]) -> NDArray[np.float64]:
    """Links between hosts that each have one port: as slow as the slower end."""
    own = np.array(ports)
    return np.concatenate(
        [np.maximum(own[:, None, :2], own[:, :2]), np.minimum(own[:, None, 2:], own[:, 2:])], axis=2
    )


def as_measured(links: Links) -> NDArray[np.float64]:
    fields = np.stack([links.latency_us, links.small_us, links.megabytes_per_s], axis=2)
    scaled: NDArray[np.float64] = fields * [1e-6, 1e-6, 1e6]
    return scaled
