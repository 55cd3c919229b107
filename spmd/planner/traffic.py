"""What a stage's collectives cost in time and in bytes, by the network model of `spmd.comm`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.comm.algorithms import ALGORITHMS, Kind
from spmd.comm.network_model import Cost, Network
from spmd.comm.wire import wire_of
from spmd.kernels import ops
from spmd.parallel.config import ParallelConfig
from spmd.topology.cluster import WITHIN_HOST, Cluster

STEP_BYTES = 200  # about the size of a step's command, and of its candidates


class Traffic(NamedTuple):
    seconds: float
    waiting: float  # the part of that in which the processor is free
    busy: float  # seconds for which it fills a host's link
    sent: NDArray[np.float64]  # by each rank
    received: NDArray[np.float64]


class Fabric:
    """The links between the ranks of one stage."""

    def __init__(
        self, cluster: Cluster, ranks: Sequence[int], wire: str, parallel: ParallelConfig
    ) -> None:
        hosts = [cluster.ranks[rank].host for rank in ranks]
        places = list(ranks) if parallel.is_flat(len(set(hosts))) else hosts
        counts, firsts = Counter(places), {place: n for n, place in reversed([*enumerate(places)])}
        self._network = Network(len(counts), cluster.slowest_link(list(dict.fromkeys(hosts))))
        self._algorithms = ALGORITHMS.get(parallel.collectives, ALGORITHMS["auto"])
        self._wire = wire if len(counts) > 1 else "f32"
        self._shares_host = np.array([counts[place] > 1 for place in places])
        self._is_host_leader = np.array([firsts[place] == n for n, place in enumerate(places)])

    def price(self, op: ops.Op, rows: int) -> Traffic:
        """Returns the time and the bytes of one collective on so many rows."""
        if isinstance(op, ops.AllToAll):
            return self._all_to_all(op, rows)
        assert isinstance(op, ops.AllReduce | ops.AllGather)
        network, wire, rows = self._network, wire_of(op, self._wire), rows * op.x.slots
        widths = op.widths if isinstance(op, ops.AllGather) else [op.x.width]
        kind: Kind = "allgather" if isinstance(op, ops.AllGather) else "allreduce"
        sizes = np.array([wire.size(rows * width) for width in widths], float)
        first = last = Cost()
        if network.peers > 1:
            _, first, last = network.fastest(kind, self._algorithms[kind], wire, int(sizes.sum()))
        if kind == "allgather":
            local, sent, received = sizes.sum(), sizes * (len(sizes) - 1), sizes.sum() - sizes
        else:
            local, loads = 4.0 * rows * op.x.width, self._is_host_leader * float(last.sent)
            loads[0] = first.sent
            sent = received = loads + self._shares_host * local
        within = self._shares_host.any() * WITHIN_HOST.seconds(local) * min(network.peers, 2)
        seconds, working, load, _ = max(first, last)
        busy = load / network.link.bytes_per_s
        return Traffic(within + seconds, seconds - working, busy, sent, received)

    def _all_to_all(self, op: ops.AllToAll, rows: int) -> Traffic:
        """Every rank is taken to be in a group like this one."""
        network, wire = Network(len(op.members), self._network.link), wire_of(op, self._wire)
        cost = network.all_to_all(wire, rows * max(map(len, op.columns)), rows * max(op.widths))
        sent, received = np.outer((cost.sent, cost.received), np.ones(len(self._shares_host)))
        busy = cost.sent / network.link.bytes_per_s
        return Traffic(cost.seconds, cost.seconds - cost.working, busy, sent, received)


def relay_seconds(cluster: Cluster, ranks: Sequence[int]) -> float:
    """Returns the time for a step's command to reach these ranks, or their candidates the first."""
    link = cluster.slowest_link(list({cluster.ranks[rank].host for rank in ranks}))
    return Network(len(ranks), link).relay_seconds(STEP_BYTES)
