"""The groupings of a cluster's ranks into stages, with quick bounds on memory and time."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby

import numpy as np

from spmd.comm.algorithms import ALGORITHMS
from spmd.comm.network_model import Network
from spmd.comm.wire import Wire
from spmd.parallel.config import ParallelConfig
from spmd.planner.cost_model import CostModel
from spmd.planner.forecast import BASE_BYTES, Array
from spmd.planner.layouts import even_groups
from spmd.planner.workload import Workload
from spmd.topology.cluster import Cluster

ALIKE = 1.2  # speeds this close count as equal, so that like machines get like shares

Groups = tuple[tuple[int, ...], ...]  # the ranks of each stage


class Candidates:
    def __init__(
        self, cost_model: CostModel, cluster: Cluster, parallel: ParallelConfig, workload: Workload
    ) -> None:
        self._spec, self._cluster, self._parallel = cost_model.header.spec, cluster, parallel
        self._loads, self._read = cost_model.loads, float(cost_model.loads(0).read.sum())
        self._workload = workload
        self._hosts = np.array([rank.host for rank in cluster.ranks])
        self._speeds = np.array([rank.speeds.read_bytes_per_s for rank in cluster.ranks])
        self._kv_heads, self._max_sharers = cost_model.max_kv_heads, cost_model.max_sharers
        self.shares = self._unlimited_shares()
        self._by_merit = self._sort_by_merit()
        self._room, self.min_seconds = cache(self._count_room), cache(self._min_seconds)

    def counts(self) -> list[int]:
        """Returns the numbers of working ranks to try: every small one, then ever fewer."""
        total, least = len(self._by_merit), self._parallel.stages or 1
        dense = range(1, 17 if total <= 16 else 9)
        sparse = (n << shift for shift in range(2, total.bit_length()) for n in (3, 4))
        return sorted({n for n in (*dense, *sparse, total) if least <= n <= total})

    def groupings(self, count: int) -> Iterator[Groups]:
        """Yields ways to group the best `count` ranks into stages, the simplest first."""
        ranks, parallel = sorted(self._by_merit[:count]), self._parallel
        max_stages = min(count, len(self._spec.cuts))
        if parallel.stages or parallel.named_plan != "auto":
            stages = parallel.stages or (count if parallel.named_plan == "pipeline" else 1)
            yield even_groups(ranks, min(stages, max_stages))
            return
        if count == 1 and ranks != [0] and self.shares[0]:
            yield ((0,),)  # the leader may be slower, but alone it waits for no message
        ranks.sort(key=self._hosts.__getitem__)
        by_host = tuple(tuple(own) for _, own in groupby(ranks, self._hosts.__getitem__))
        even = [
            even_groups(ranks, n) for n in (1, 2, 3, 4, 8, 16, 32, max_stages) if n <= max_stages
        ]
        yield from sorted(dict.fromkeys([by_host] * (len(by_host) <= max_stages) + even), key=len)

    def dcp_sizes(self, groups: Groups) -> list[int]:
        """Returns the decode context parallel sizes to try, the smallest first."""
        most = 1 if self._parallel.exact else self._max_sharers(max(map(len, groups)))
        if asked := self._parallel.decode_context_parallel_size:
            return [min(asked, most)]
        return [size for size in range(1, most + 1) if most % size == 0]

    def spare(self, groups: Groups, context: int, dcp_size: int | None = None) -> float:
        """Returns an upper bound on the free bytes, by default with the cache split the most.

        Ranks beyond the KV heads replicate them, as far as they do not split them.
        """
        copies = len(groups[0]) / self._kv_heads / (dcp_size or self.dcp_sizes(groups)[-1])
        empty, full = self._loads(0), self._loads(context, self._workload.sequences)
        with_states = self._loads(0, 1, self._workload.state_pool(context, self._spec.context))
        kv_bytes = (full.held.sum() - empty.held.sum()) * max(copies, 1)
        return float(
            self._room(groups) - (with_states.held.sum() - empty.tied_embedding_bytes) - kv_bytes
        )

    def _count_room(self, groups: Groups) -> float:
        cluster, ranks = self._cluster, np.concatenate(groups)
        counts = np.bincount(cluster.rank_pools[0, ranks])
        return sum(
            cluster.pools[pool].memory - n * BASE_BYTES * (pool < len(cluster.hosts))
            for pool, n in enumerate(counts)
            if n
        )

    def _min_seconds(self, groups: Groups) -> float:
        """Returns a token's time if shares could be cut as finely as wanted."""
        seconds, total = 0.0, self.shares[np.concatenate(groups)].sum()
        for group in map(list, groups):
            hosts = set(self._hosts[group].tolist())
            link = min(self._cluster.typical_links[host] for host in hosts)
            all_reduce = self._all_reduce_seconds(Network(len(hosts), link))
            reading = self._read / self._speeds[group].sum()
            whole_model = reading + self._spec.sublayer_count * all_reduce
            seconds += self.shares[group].sum() / total * whole_model
        return seconds

    def _all_reduce_seconds(self, network: Network) -> float:
        if network.peers == 1:
            return 0
        wire, algorithms = Wire.for_all_reduce("q8", self._spec.hidden), ALGORITHMS["auto"]
        size = wire.size(self._spec.hidden)
        return network.fastest("allreduce", algorithms["allreduce"], wire, size).slowest.seconds

    def _unlimited_shares(self) -> Array:
        """Returns each rank's share if memory were no limit."""
        given = self._parallel.read_shares(len(self._hosts))
        if given or self._parallel.named_plan != "auto":
            return np.array(given or [1.0] * len(self._hosts))
        speeds = self._speeds.copy()
        for rank in np.argsort(-speeds):
            speeds[(speeds < speeds[rank]) & (speeds * ALIKE > speeds[rank])] = speeds[rank]
        rounded: Array = np.maximum(np.round(speeds / speeds.max(), 2), 0.01)
        return rounded

    def _sort_by_merit(self) -> list[int]:
        """Sorts ranks by having cores of their own, then by speed and links, then by memory."""
        cluster, merits = self._cluster, {}
        share_seconds = self._read / self._speeds.max() / len(cluster.ranks)
        syncs = np.array([link.seconds(2 * self._spec.hidden) for link in cluster.typical_links])
        syncs = self._spec.sublayer_count * np.where(syncs < 2 * syncs.min(), syncs.min(), syncs)
        for n, rank in enumerate(cluster.ranks):
            if self.shares[n]:
                seconds = share_seconds / self.shares[n] + syncs[rank.host]
                room = np.round(np.log2(cluster.pools[cluster.rank_pools[0, n]].memory + 1))
                merits[n] = cluster.oversubscribed[n], seconds, -room, rank.host
        return sorted(merits, key=merits.__getitem__)


def fill(wanted: Array, limits: Array) -> Array:
    """Returns shares in the wanted proportions, each capped at its fraction in `limits`."""
    low, high = 0.0, 1 / wanted[wanted > 0].min()
    for _ in range(24):
        middle = (low + high) / 2
        is_short = np.minimum(wanted * middle, limits).sum() < 1
        low, high = (middle, high) if is_short else (low, middle)
    shares = np.minimum(wanted * high, limits)
    return np.where(wanted > 0, np.maximum(np.round(shares / shares.max(), 3), 1e-3), 0)
