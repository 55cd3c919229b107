"""The measured links between hosts, and a ring order that suits them."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from spmd.record import Record

SMALL_BYTES = 2500  # about the size of one token's all-reduce


class Links(Record, frozen=True):
    """Each table is indexed [from][to], with zeros on the diagonal."""

    latency_us: list[list[float]]  # half a round trip
    small_us: list[list[float]]  # for a message of SMALL_BYTES on an idle link
    megabytes_per_s: list[list[float]]

    def between(self, hosts: Sequence[int]) -> "Links":
        """Returns the links among some of the hosts, in the given order."""
        tables = self.latency_us, self.small_us, self.megabytes_per_s
        return Links(*([[table[i][j] for j in hosts] for i in hosts] for table in tables))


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
