"""Measures the links between hosts. `comm` has one rank on each, and they call these together."""

import socket
import time
from collections.abc import Iterator
from itertools import permutations

import numpy as np

from spmd.distributed.messages import all_gather, barrier, broadcast
from spmd.distributed.mpi import MPI, blocking
from spmd.io.cache_folder import DiskCache
from spmd.topology.links import SMALL_BYTES, Links

BULK_BYTES = 1 << 19
CHECK_BYTES = 60_000
PINGS = 11
BURST = 8  # messages
IDLE_SECONDS = 0.0005  # about the time between two collectives of a step
MAX_DRIFT = 2.5  # a link that has become this many times faster or slower has changed


def known_links(comm: MPI.Comm, afresh: bool = False) -> Links:
    """Returns the cached survey of these hosts, or a new one if a quick check finds a change."""
    hosts = all_gather(comm, socket.gethostname(), str)
    memo = DiskCache("links", (hosts, Links.__struct_fields__), Links)
    known = broadcast(comm, memo.read() if comm.rank == 0 and not afresh else None, Links | None)
    if known and _still_holds(comm, known):
        return known
    links = survey(comm)
    if comm.rank == 0:
        memo.write(links)
    return links


def have_changed(before: Links, now: Links) -> bool:
    """Returns whether any link differs between two surveys of the same hosts."""
    return not all(
        _is_close(_check_seconds(before, *pair), _check_seconds(now, *pair))
        for pair in permutations(range(len(now.latency_us)), 2)
    )


def survey(comm: MPI.Comm) -> Links:
    """Measures every link. Pairs that share no host are measured at the same time."""
    latency, small, rate, message = np.zeros((4, comm.size))
    for partner in _partners(comm.rank, comm.size):
        barrier(comm)
        for sender in sorted({comm.rank, partner}) if partner != comm.rank else ():
            ping = np.median(_round_trips(comm, partner, sender, 1, PINGS))
            short = np.median(_round_trips(comm, partner, sender, SMALL_BYTES, PINGS))
            bulk = min(_round_trips(comm, partner, sender, BULK_BYTES, 2))
            if sender == comm.rank:
                latency[partner], small[partner] = ping / 2, max(short - ping / 2, ping / 2)
                rate[partner] = BULK_BYTES / max(bulk - ping, bulk / 4)
        if partner != comm.rank:
            one, many = (_swap_seconds(comm, partner, count) for count in (1, BURST))
            message[partner] = max(many - one, 0) / (BURST - 1)
    rows = latency * 1e6, small * 1e6, rate / 1e6, message * 1e6
    return Links(*(all_gather(comm, own.tolist(), list[float]) for own in rows))


def _still_holds(comm: MPI.Comm, known: Links) -> bool:
    """Returns whether the links are as surveyed. It tries three times, as a host may be busy."""
    return any(all(all_gather(comm, _check_next_link(comm, known), bool)) for _ in range(3))


def _check_next_link(comm: MPI.Comm, known: Links) -> bool:
    """Returns whether this host's link to the next one is as fast as it was."""
    holds = True
    for phase in range(3):
        for sender in range(comm.size):
            receiver = (sender + 1) % comm.size
            own_phase = sender % 2 if receiver else 2  # so that no host is in two pairs at once
            if phase == own_phase and comm.rank in (sender, receiver):
                partner = receiver if comm.rank == sender else sender
                seconds = min(_round_trips(comm, partner, sender, CHECK_BYTES, 2))
                if comm.rank == sender:
                    holds = _is_close(seconds, _check_seconds(known, sender, receiver))
    return holds


def _check_seconds(links: Links, sender: int, receiver: int) -> float:
    """Returns the expected time of the round trip that checks a link."""
    transfer_us = CHECK_BYTES / links.megabytes_per_s[sender][receiver]
    return (transfer_us + 2 * links.latency_us[sender][receiver]) / 1e6


def _is_close(seconds: float, expected: float) -> bool:
    return 1 / MAX_DRIFT < seconds / expected < MAX_DRIFT


def _partners(rank: int, ranks: int) -> Iterator[int]:
    """Yields a round-robin in which every pair meets once. A rank that sits out gets itself."""
    return ((phase - rank) % ranks for phase in range(ranks))


def _swap_seconds(comm: MPI.Comm, partner: int, count: int) -> float:
    """Returns the time for two hosts to send each other `count` messages of one byte."""
    data, replies, seconds = bytearray(1), [bytearray(1) for _ in range(count)], []
    for _ in range(PINGS):
        with blocking:
            started = time.perf_counter()
            requests = [comm.Irecv(reply, partner) for reply in replies]
            MPI.Request.Waitall(requests + [comm.Isend(data, partner) for _ in replies])
            seconds.append(time.perf_counter() - started)
    return float(np.median(seconds))


def _round_trips(comm: MPI.Comm, partner: int, sender: int, size: int, times: int) -> list[float]:
    """Returns the seconds of each trip of `size` bytes from `sender`, with a reply of one byte."""
    data, reply, seconds = bytearray(size), bytearray(1), []
    for _ in range(times):
        idle_until = time.perf_counter() + (IDLE_SECONDS if sender == comm.rank else 0)
        with blocking:
            while (started := time.perf_counter()) < idle_until:
                pass  # sleeping would add a wake-up time that a step never pays
            if sender == comm.rank:
                comm.Send(data, partner)
                comm.Recv(reply, partner)
            else:
                comm.Recv(data, partner)
                comm.Send(reply, partner)
            seconds.append(time.perf_counter() - started)
    return seconds
