"""Chooses an algorithm and chunk size for each size of message, by timing them on the cluster."""

import logging
import socket
from collections.abc import Sequence
from itertools import groupby
from math import log2

from msgspec.structs import replace

from spmd.comm.algorithms import ALGORITHMS, CHUNKS, Kind
from spmd.comm.group import CollectivePath, Group
from spmd.comm.script import Player, Script
from spmd.comm.stopwatch import overlap_fraction, time_scripts
from spmd.comm.wire import Wire
from spmd.distributed.messages import all_gather, broadcast
from spmd.distributed.mpi import MPI
from spmd.io.cache_folder import DiskCache
from spmd.record import Record
from spmd.topology.link_costs import (
    OVERLAP_FRACTION,
    all_reduce_cost,
    as_measured,
    exchange_seconds,
    slowest,
)
from spmd.topology.link_survey import MAX_DRIFT, have_changed, known_links
from spmd.topology.links import Links, order_ring

log = logging.getLogger(__name__)

SIZES = [1 << n for n in range(10, 21)]  # in bytes on the wire
TIE = 1.03  # among paths this close to the fastest, the one that sends least wins
MAX_SLOWDOWN = 1.8  # a path that sends more, and is this much slower, is not tried on larger sizes
SATURATED_SECONDS = 0.02  # past this only bandwidth counts, and larger sizes teach nothing new
ALWAYS_TIMED = SIZES.index(1 << 15)  # sizes up to this one are timed however slow the link is


class TunedPath(Record, frozen=True):
    path: CollectivePath
    seconds: float


class Tuning(Record, frozen=True):
    links: Links
    ring: tuple[int, ...]
    choices: dict[Kind, list[TunedPath]]  # for each of SIZES
    hidden: float  # the fraction of a transfer's time that compute can overlap

    def covers(self, kinds: Sequence[Kind]) -> bool:
        return all(kind in self.choices for kind in kinds)

    def path(self, kind: Kind, size: int) -> CollectivePath:
        return self.choices[kind][_nearest(size)].path

    def seconds(self, kind: Kind, size: int) -> float:
        return self.choices[kind][_nearest(size)].seconds * size / SIZES[_nearest(size)]

    def describe(self, kind: Kind) -> str:
        runs = groupby(zip(SIZES, self.choices[kind], strict=True), lambda each: each[1].path)
        return ", ".join(f"{path} from {next(run)[0] >> 10} KiB" for path, run in runs)


class Tuner:
    def __init__(self, group: Group, player: Player, wire: Wire, collectives: str) -> None:
        self._group, self._player, self._wire = group, player, wire
        self._algorithms, self._comm = ALGORITHMS[collectives], group.host_leaders

    def tune(
        self,
        kinds: Sequence[Kind],
        afresh: bool = False,
        low_traffic: bool = False,
        links: Links | None = None,
    ) -> Tuning:
        """Returns the cached tuning or a new one, and sets the group's ring order.

        All ranks of the group call this together. Timing sends far more bytes than a shard holds,
        so with `low_traffic` a missing tuning is estimated from the links' speeds. `links` are
        those between the peers, if they have just been checked.
        """
        is_host_leader = self._group.is_host_leader
        tuning = (
            self._load_or_measure(kinds, afresh, low_traffic, links) if is_host_leader else None
        )
        tuning = broadcast(self._group.comm, tuning, Tuning)
        self._group.ring = tuning.ring
        return tuning

    def _load_or_measure(
        self, kinds: Sequence[Kind], afresh: bool, low_traffic: bool, links: Links | None
    ) -> Tuning:
        hosts, is_first = all_gather(self._comm, socket.gethostname(), str), self._comm.rank == 0
        key = hosts, MPI.Get_library_version(), self._wire.name, self._algorithms, SIZES, CHUNKS
        memo = DiskCache("tuning", key, Tuning)
        cached = memo.read() if is_first and not afresh else None
        known = broadcast(self._comm, cached, Tuning | None)
        if low_traffic and known and known.covers(kinds):
            return known
        links = links or known_links(self._comm, afresh, low_traffic)
        if low_traffic:
            return self._forecast(kinds, links)
        if known and have_changed(known.links, links):
            known = replace(known, links=links) if self._is_as_fast(known) else None
            if known and is_first:
                memo.write(known)
            elif is_first:
                log.info("The network's speed has changed since it was tuned.")
        if known and known.covers(kinds):
            return known
        if is_first:
            log.info("Tuning collectives for %d peers; later starts will reuse that.", len(hosts))
        links = known.links if known else links
        self._group.ring = ring = known.ring if known else self._order_ring(links)
        choices = dict(known.choices) if known else {}
        choices |= {kind: self._choose(kind) for kind in kinds if kind not in choices}
        tuning = Tuning(links, ring, choices, self._measure_overlap(kinds[0], choices[kinds[0]]))
        if is_first:
            memo.write(tuning)
        return tuning

    def _forecast(self, kinds: Sequence[Kind], links: Links) -> Tuning:
        peers, link = self._comm.size, slowest(as_measured(links))

        def choice(kind: Kind, size: int) -> TunedPath:
            seconds, _, quicker = all_reduce_cost(peers, link, size)
            name = quicker if quicker in self._algorithms[kind] else self._algorithms[kind][0]
            gather = exchange_seconds(peers, link, size * (peers - 1) / peers)
            return TunedPath(
                CollectivePath(name, CHUNKS[0]), seconds if kind == "allreduce" else gather
            )

        choices = {kind: [choice(kind, size) for size in SIZES] for kind in kinds}
        return Tuning(links, self._order_ring(links), choices, OVERLAP_FRACTION * link.waiting)

    def _order_ring(self, links: Links) -> tuple[int, ...]:
        return broadcast(self._comm, order_ring(links), tuple[int, ...])

    def _is_as_fast(self, known: Tuning) -> bool:
        """Returns whether one collective still takes its tuned time, though the links look changed.

        A busy host makes a fast link's survey erratic, and that is no reason to tune again.
        """
        self._group.ring, kind = known.ring, next(iter(known.choices))
        tuned = known.choices[kind][ALWAYS_TIMED]
        script = self._script(kind, SIZES[ALWAYS_TIMED], tuned.path)
        ratios = (time_scripts(self._comm, [script], 0.002, 3)[0] / tuned.seconds for _ in range(3))
        return any(1 / MAX_DRIFT < ratio < MAX_DRIFT for ratio in ratios)

    def _measure_overlap(self, kind: Kind, choices: list[TunedPath]) -> float:
        n = max(sum(choice.seconds < SATURATED_SECONDS for choice in choices[:-2]) - 1, 0)
        script = self._script(kind, SIZES[n], choices[n].path)
        return overlap_fraction(self._comm, script, choices[n].seconds)

    def _choose(self, kind: Kind) -> list[TunedPath]:
        algorithms, choices = list(self._algorithms[kind]), list[TunedPath]()
        if len(self._group.hosts) == 2:  # nothing sends less, or in fewer trips
            algorithms = ["exchange"] if "exchange" in algorithms else algorithms[:1]
        for size in SIZES:
            if len(choices) > ALWAYS_TIMED and choices[-1].seconds > SATURATED_SECONDS:
                path = CollectivePath(choices[-1].path.algorithm, CHUNKS[0])
                choices.append(TunedPath(path, 2 * choices[-1].seconds))
                continue
            # Chunk sizes that give the same number of messages are timed only once.
            scripts: dict[tuple[str, int], tuple[CollectivePath, Script]] = {}
            for path in (CollectivePath(name, chunk) for name in algorithms for chunk in CHUNKS):
                script = self._script(kind, size, path)
                messages = sum(all_gather(self._comm, script.messages, int))
                scripts.setdefault((path.algorithm, messages), (path, script))
            paths, candidates = zip(*scripts.values(), strict=True)
            times = time_scripts(self._comm, candidates, 0.008, 5 if size < 1 << 17 else 2)
            seconds = dict(zip(paths, times, strict=True))
            best = next(path for path in paths if seconds[path] <= TIE * min(times))
            choices.append(TunedPath(best, seconds[best]))
            close = {path.algorithm for path in paths if seconds[path] < MAX_SLOWDOWN * min(times)}
            algorithms = algorithms[:2] + [name for name in algorithms[2:] if name in close]
        return choices

    def _script(self, kind: Kind, size: int, path: CollectivePath) -> Script:
        script, wire, hosts = Script(self._player), self._wire, len(self._group.hosts)
        if kind == "allreduce":
            blocks = script.stage("zeros", size // wire.block_bytes, wire.plain.block_bytes)
            self._group.all_reduce_between_hosts(script, blocks, wire, path)
        else:
            borders = [size * n // hosts for n in range(hosts + 1)]
            self._group.all_gather_between_hosts(
                script, script.stage("pieces", size), borders, path
            )
        return script


def _nearest(size: int) -> int:
    return min(max(round(log2(max(size, 1) / SIZES[0])), 0), len(SIZES) - 1)
