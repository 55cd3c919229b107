"""Chooses an algorithm and chunk size for each size of message, by timing the best forecasts."""

import logging
import socket
from collections.abc import Iterable, Sequence
from itertools import groupby
from math import log2

from msgspec.structs import replace

from spmd.comm.algorithms import ALGORITHMS, CHUNKS, Kind
from spmd.comm.group import CollectivePath, Group
from spmd.comm.network_model import Network
from spmd.comm.script import Player, Script
from spmd.comm.stopwatch import overlap_fraction, time_scripts
from spmd.comm.wire import Wire
from spmd.distributed.messages import all_gather, broadcast
from spmd.distributed.mpi import MPI
from spmd.io.cache_folder import DiskCache
from spmd.partition import even_borders
from spmd.record import Record
from spmd.topology.link_survey import MAX_DRIFT, have_changed, known_links
from spmd.topology.links import Links, order_ring, slowest

log = logging.getLogger(__name__)

SIZES = [1 << n for n in range(10, 21)]  # in bytes on the wire
TIE = 1.03  # among paths this close to the fastest, the one that sends least wins
MAX_TIMED = 3  # algorithms for each size, besides the one that won at the size before
FEW_PACKETS = 1 << 14  # up to this size, what each packet costs decides, so more are timed
MAX_SLOWDOWN = 1.5  # an algorithm that is forecast to be this much slower is not timed
FORECAST_TIE = 1.1  # forecasts this close count as equal
MAX_TIMED_SECONDS = 0.003  # on the link; sizes that take longer teach nothing new
ALWAYS_TIMED = SIZES.index(1 << 15)  # sizes up to this one are timed however slow the link is
OVERLAP_SIZE = 1 << 18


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
        self, kinds: Sequence[Kind], afresh: bool = False, links: Links | None = None
    ) -> Tuning:
        """Returns the cached tuning or a new one, and sets the group's ring order.

        All ranks of the group call this together. `links` are those between the peers, if they
        have just been checked.
        """
        tuning = self._load_or_measure(kinds, afresh, links) if self._group.is_host_leader else None
        tuning = broadcast(self._group.comm, tuning, Tuning)
        self._group.ring = tuning.ring
        return tuning

    def _load_or_measure(self, kinds: Sequence[Kind], afresh: bool, links: Links | None) -> Tuning:
        hosts, is_first = all_gather(self._comm, socket.gethostname(), str), self._comm.rank == 0
        key = hosts, MPI.Get_library_version(), self._wire.name, self._algorithms, SIZES, CHUNKS
        memo = DiskCache("tuning", (key, Links.__struct_fields__), Tuning)
        cached = memo.read() if is_first and not afresh else None
        known = broadcast(self._comm, cached, Tuning | None)
        links = links or known_links(self._comm, afresh)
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
        network = Network(len(hosts), slowest(links.as_array()))
        choices |= {kind: self._choose(kind, network) for kind in kinds if kind not in choices}
        hidden = self._measure_overlap(kinds[0], choices[kinds[0]], network)
        tuning = Tuning(links, ring, choices, hidden)
        if is_first:
            memo.write(tuning)
        return tuning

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

    def _measure_overlap(self, kind: Kind, choices: list[TunedPath], network: Network) -> float:
        n = SIZES.index(min(_timed_sizes(network)[-1], OVERLAP_SIZE))
        script = self._script(kind, SIZES[n], choices[n].path)
        return overlap_fraction(self._comm, script, choices[n].seconds)

    def _choose(self, kind: Kind, network: Network) -> list[TunedPath]:
        choices = list[TunedPath]()
        for size in _timed_sizes(network):
            paths, winners = [], [choice.path.algorithm for choice in choices[-1:]]
            if self._comm.rank == 0:
                paths = shortlist(network, kind, self._algorithms[kind], self._wire, size, winners)
            paths = broadcast(self._comm, paths, list[CollectivePath])
            scripts = [self._script(kind, size, path) for path in paths]
            # Short sums gain from few trips, which shows only if ranks do not start together.
            lag = 2 * network.link.latency * (size <= FEW_PACKETS)
            times = time_scripts(self._comm, scripts, 0.004, 5 if size < 1 << 17 else 2, lag)
            timed = map(TunedPath, paths, times)
            choices.append(next(each for each in timed if each.seconds <= TIE * min(times)))
        for size in SIZES[len(choices) :]:
            choices.append(self._extrapolate(kind, network, choices[-1], size))
        return choices

    def _extrapolate(self, kind: Kind, network: Network, half: TunedPath, size: int) -> TunedPath:
        """The winner at half the size stays, unless another is forecast to be clearly faster."""
        wire, name = self._wire, half.path.algorithm
        before, kept = (network.forecast(kind, name, wire, each) for each in (size // 2, size))
        best = network.fastest(kind, self._algorithms[kind], wire, size)
        if kept.slowest.seconds < FORECAST_TIE * best.slowest.seconds:
            best = kept
        seconds = half.seconds * best.slowest.seconds / before.slowest.seconds
        return TunedPath(CollectivePath(best.algorithm, CHUNKS[0]), seconds)

    def _script(self, kind: Kind, size: int, path: CollectivePath) -> Script:
        script, wire, hosts = Script(self._player), self._wire, len(self._group.hosts)
        if kind == "allreduce":
            blocks = script.stage("zeros", size // wire.block_bytes, wire.plain.block_bytes)
            self._group.all_reduce_between_hosts(script, blocks, wire, path)
        else:
            borders = even_borders(size, hosts)
            self._group.all_gather_between_hosts(
                script, script.stage("pieces", size), borders, path
            )
        return script


def shortlist(
    network: Network,
    kind: Kind,
    algorithms: Sequence[str],
    wire: Wire,
    size: int,
    winners: Sequence[str] = (),
) -> list[CollectivePath]:
    """Returns the paths that are worth timing, with those that send less first.

    The model cannot tell which chunk size suits a network, so its favourite is timed with each.
    """

    def distinct(paths: Iterable[CollectivePath]) -> dict[CollectivePath, float]:
        """Paths with the same costs are one script under several names."""
        found: dict[object, tuple[CollectivePath, float]] = {}
        for path in paths:
            forecast = network.forecast(kind, path.algorithm, wire, size, path.chunk)
            found.setdefault((forecast.first, forecast.last), (path, forecast.slowest.seconds))
        return dict(found.values())

    seconds = distinct(CollectivePath(name, CHUNKS[0]) for name in algorithms)
    least = min(seconds.values())
    close = [path for path in seconds if seconds[path] < MAX_SLOWDOWN * least]
    best = sorted(close, key=lambda path: max(seconds[path], FORECAST_TIE * least))
    best = best[: MAX_TIMED * (2 if size <= FEW_PACKETS else 1)]
    return [
        each
        for path in seconds
        if path in best or path.algorithm in winners
        for each in distinct(
            path._replace(chunk=chunk) for chunk in (CHUNKS if path == best[0] else CHUNKS[:1])
        )
    ]


def _timed_sizes(network: Network) -> list[int]:
    largest = max(SIZES[ALWAYS_TIMED], MAX_TIMED_SECONDS * network.link.bytes_per_s)
    return [size for size in SIZES if size <= largest]


def _nearest(size: int) -> int:
    return min(max(round(log2(max(size, 1) / SIZES[0])), 0), len(SIZES) - 1)
