"""Measuring the links between hosts, and ordering a ring by them."""

import time
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from spmd.comm.world import MPI, collect
from spmd.io.spec import Record

BULK_BYTES = 1 << 19
PINGS = 15


class Links(Record, frozen=True):
    """[from][to], with zeros on the diagonal."""

    latency_us: list[list[float]]  # half a round trip
    megabytes_per_s: list[list[float]]


def survey(comm: MPI.Comm) -> Links:
    """All ranks call this together. Pairs that share no host are measured at the same time."""
    latency, rate = [0.0] * comm.size, [0.0] * comm.size
    for partner in _partners(comm.rank, comm.size):
        collect(comm, None)
        for sender in sorted({comm.rank, partner}) if partner != comm.rank else ():
            ping = float(np.median(_round_trips(comm, partner, sender, 1, PINGS)))
            bulk = min(_round_trips(comm, partner, sender, BULK_BYTES, 2))
            if sender == comm.rank:
                latency[partner] = ping / 2 * 1e6
                rate[partner] = BULK_BYTES / max(bulk - ping, bulk / 4) / 1e6
    return Links(collect(comm, latency), collect(comm, rate))


def order_ring(links: Links) -> tuple[int, ...]:
    """A tour that avoids slow links. Those within a factor of two count as equal, as noise."""
    rates = np.array(links.megabytes_per_s) + np.eye(len(links.latency_us))
    micros = np.array(links.latency_us) + 60_000 / rates  # for a message of usual size
    micros = np.maximum(micros, micros.T)
    best = micros[~np.eye(len(micros), dtype=bool)].min(initial=np.inf)
    # A ring runs at the pace of its slowest link, so one bad link outweighs many middling ones.
    return _shorten(16.0 ** np.floor(np.log2(np.maximum(micros / best, 1))))


def _shorten(costs: NDArray[np.float64]) -> tuple[int, ...]:
    """Nearest neighbours first, then any stretch whose reversal helps is reversed."""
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


def _partners(rank: int, ranks: int) -> Iterator[int]:
    """A round-robin in which every pair meets once. A rank that sits out gets itself."""
    return ((turn - rank) % ranks for turn in range(ranks))


def _round_trips(comm: MPI.Comm, partner: int, sender: int, size: int, times: int) -> list[float]:
    data, reply, seconds = bytearray(size), bytearray(1), []
    for _ in range(times):
        started = time.perf_counter()
        if sender == comm.rank:
            comm.Send(data, partner)
            comm.Recv(reply, partner)
        else:
            comm.Recv(data, partner)
            comm.Send(reply, partner)
        seconds.append(time.perf_counter() - started)
    return seconds
