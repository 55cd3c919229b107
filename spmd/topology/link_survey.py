"""Measuring the links between hosts. `comm` has a rank on each, and all call these together."""

import socket
import time
from collections.abc import Iterator

import numpy as np

from spmd.distributed.messages import all_gather, barrier, broadcast
from spmd.distributed.mpi import MPI
from spmd.io.cache_folder import Memo
from spmd.topology.links import SMALL_BYTES, Links

BULK_BYTES = 1 << 19
CHECK_BYTES = 60_000
PINGS = 15
REST_SECONDS = 0.0005  # about what lies between two syncs
CHANGED = 2.5  # times faster or slower than when it was measured


def known_links(comm: MPI.Comm, afresh: bool = False, is_frugal: bool = False) -> Links:
    """The last survey of these hosts, unless a quick look shows that a link has changed.

    If frugal it takes no such look, and a new survey is a brief one.
    """
    memo = Memo("links", all_gather(comm, socket.gethostname(), str), Links)
    known = broadcast(comm, memo.read() if comm.rank == 0 and not afresh else None, Links | None)
    if known and (
        is_frugal or any(all(all_gather(comm, _still_holds(comm, known), bool)) for _ in range(3))
    ):
        return known
    links = survey(comm, CHECK_BYTES if is_frugal else BULK_BYTES)
    if comm.rank == 0:
        memo.write(links)
    return links


def survey(comm: MPI.Comm, bulk_bytes: int = BULK_BYTES) -> Links:
    """Pairs that share no host are measured at the same time."""
    latency, small, rate = np.zeros((3, comm.size))
    for partner in _partners(comm.rank, comm.size):
        barrier(comm)
        for sender in sorted({comm.rank, partner}) if partner != comm.rank else ():
            ping, short = (
                np.median(_round_trips(comm, partner, sender, size, PINGS))
                for size in (1, SMALL_BYTES)
            )
            bulk = min(_round_trips(comm, partner, sender, bulk_bytes, 2))
            if sender == comm.rank:
                latency[partner], small[partner] = ping / 2, max(short - ping / 2, ping / 2)
                rate[partner] = bulk_bytes / max(bulk - ping, bulk / 4)
    rows = latency * 1e6, small * 1e6, rate / 1e6
    return Links(*(all_gather(comm, own.tolist(), list[float]) for own in rows))


def _still_holds(comm: MPI.Comm, known: Links) -> bool:
    """Each host tries its link to the next."""
    holds = True
    for turn in range(3):
        for sender in range(comm.size):
            taker = (sender + 1) % comm.size
            is_due = turn == (sender % 2 if taker else 2)  # so that no host is in two pairs at once
            if is_due and comm.rank in (sender, taker):
                partner = sender + taker - comm.rank
                seconds = min(_round_trips(comm, partner, sender, CHECK_BYTES, 2))
                expected = CHECK_BYTES / known.megabytes_per_s[sender][taker]
                expected += 2 * known.latency_us[sender][taker]
                holds &= comm.rank == taker or 1 / CHANGED < seconds * 1e6 / expected < CHANGED
    return holds


def _partners(rank: int, ranks: int) -> Iterator[int]:
    """A round-robin in which every pair meets once. A rank that sits out gets itself."""
    return ((turn - rank) % ranks for turn in range(ranks))


def _round_trips(comm: MPI.Comm, partner: int, sender: int, size: int, times: int) -> list[float]:
    data, reply, seconds = bytearray(size), bytearray(1), []
    for _ in range(times):
        rested = time.perf_counter() + REST_SECONDS * (sender == comm.rank)
        while (started := time.perf_counter()) < rested:
            pass  # asleep, the core would wake as slowly as it never does in a step
        if sender == comm.rank:
            comm.Send(data, partner)
            comm.Recv(reply, partner)
        else:
            comm.Recv(data, partner)
            comm.Send(reply, partner)
        seconds.append(time.perf_counter() - started)
    return seconds
