"""Machines as the planner sees them, whether they were measured or described."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.topology.links import Link, slowest


class Speeds(NamedTuple):
    """One rank's speeds with all of its threads. The defaults are those of a modest board."""

    read_bytes_per_s: float = 15e9  # weights, as a decoded token reads them
    int8_ops_per_s: float = 200e9
    float_ops_per_s: float = 80e9
    stalled: float = 0.0  # the fraction of time that other programs take, in long time slices


class Host(NamedTuple):
    name: str
    memory: float  # bytes that its ranks may use
    cores: int


class Gpu(NamedTuple):
    name: str
    memory: float  # bytes that the rank may use
    is_unified: bool  # whether that memory is shared with the host


class Rank(NamedTuple):
    host: int
    threads: int
    speeds: Speeds = Speeds()
    gpu: Gpu | None = None
    arithmetic: str = ""  # ranks for which this is equal compute the same bits

    def is_like(self, other: "Rank") -> bool:
        return (self.host, self.gpu) == (other.host, other.gpu)


class Pool(NamedTuple):
    """The memory of a host or of a GPU."""

    name: str
    memory: float


WITHIN_HOST = Link(1e-6, 1.5e-6, 8e9, 0.5e-6)


@dataclass(frozen=True, eq=False)
class Cluster:
    hosts: Sequence[Host]
    ranks: Sequence[Rank]
    links: NDArray[np.float64]  # [from, to, the fields of a Link]

    @cached_property
    def pools(self) -> list[Pool]:
        """The memory pools of the hosts, followed by those of the GPUs."""
        gpus = [(self.hosts[rank.host].name, rank.gpu) for rank in self.ranks if rank.gpu]
        return [Pool(host.name, host.memory) for host in self.hosts] + [
            Pool(f"{host}'s {gpu.name}", gpu.memory) for host, gpu in gpus
        ]

    @cached_property
    def rank_pools(self) -> NDArray[np.intp]:
        """[2, ranks]: the two pools that each rank's shard counts against.

        They differ only for a GPU with unified memory, whose first pool is its host's.
        """
        found, gpus = [], count(len(self.hosts))
        for rank in self.ranks:
            own = next(gpus) if rank.gpu else rank.host
            found.append((rank.host if rank.gpu and rank.gpu.is_unified else own, own))
        return np.array(found).T

    def by_pool(self, sizes: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns the bytes used in each pool, given the bytes of each rank's shard."""
        (first, second), pools = self.rank_pools, len(self.pools)
        twice = np.bincount(second, sizes * (first != second), pools)
        return (np.bincount(first, sizes, pools) + twice).astype(float)

    @cached_property
    def oversubscribed(self) -> list[bool]:
        """For each rank, whether earlier ranks have left too few of its host's cores for it."""
        used, found = Counter[int](), []
        for rank in self.ranks:
            used[rank.host] += rank.threads
            found.append(used[rank.host] > max(self.hosts[rank.host].cores, rank.threads))
        return found

    def is_heterogeneous(self, ranks: Sequence[int]) -> bool:
        return len({self.ranks[rank].arithmetic for rank in ranks}) > 1

    def slowest_link(self, hosts: Sequence[int]) -> Link:
        return slowest(self.links[np.ix_(hosts, hosts)]) if len(hosts) > 1 else WITHIN_HOST

    @cached_property
    def typical_links(self) -> list[Link]:
        """Each host's median link to the others."""
        size = len(self.hosts)
        if size == 1:
            return [WITHIN_HOST]
        others = self.links[~np.eye(size, dtype=bool)].reshape(size, size - 1, -1)
        return [Link(*fields) for fields in np.median(others, axis=1).tolist()]


def through_a_switch(ports: Sequence[Link]) -> NDArray[np.float64]:
    """Returns the links between hosts on one switch. Each is as slow as its slower port."""
    own = np.array(ports)
    is_rate = np.array(Link._fields) == "bytes_per_s"
    least, most = np.minimum(own[:, None], own), np.maximum(own[:, None], own)
    links: NDArray[np.float64] = np.where(is_rate, least, most)
    return links
