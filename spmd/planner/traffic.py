"""What a collective costs in time and in bytes, by the algorithms of `spmd.comm`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.comm.wire import wire_of
from spmd.kernels import ops
from spmd.topology.cluster import WITHIN_HOST, Cluster
from spmd.topology.link_costs import all_reduce_cost, exchange_seconds


class Traffic(NamedTuple):
    seconds: float
    busy: float  # seconds for which it fills a host's link
    sent: NDArray[np.float64]  # by each rank
    received: NDArray[np.float64]


class Fabric:
    """The links between the ranks of one stage."""

    def __init__(self, cluster: Cluster, ranks: Sequence[int], wire: str, is_flat: bool) -> None:
        hosts = [cluster.ranks[rank].host for rank in ranks]
        self.link = cluster.slowest_link(list(dict.fromkeys(hosts)))
        places = list(ranks) if is_flat else hosts
        counts, firsts = Counter(places), {place: n for n, place in reversed([*enumerate(places)])}
        self._peers = len(counts)
        self._wire = wire if self._peers > 1 else "f32"
        self._shares_host = np.array([counts[place] > 1 for place in places])
        self._is_host_leader = np.array([firsts[place] == n for n, place in enumerate(places)])

    def price(self, op: ops.Op, rows: int) -> Traffic:
        """Returns the time and the bytes of one collective on so many rows."""
        assert isinstance(op, ops.AllReduce | ops.AllGather)
        wire, others, rows = wire_of(op, self._wire), self._peers - 1, rows * op.x.slots
        if isinstance(op, ops.AllGather):
            sizes = np.array([wire.size(rows * width) for width in op.widths], float)
            load = sizes.sum() * others / self._peers
            seconds, local = exchange_seconds(self._peers, self.link, load), sizes.sum()
            sent, received = sizes * (len(sizes) - 1), sizes.sum() - sizes
        else:
            seconds, load, _ = all_reduce_cost(self._peers, self.link, wire.size(rows * op.x.width))
            local = 4.0 * rows * op.x.width
            sent = received = self._is_host_leader * load + self._shares_host * local
        within = self._shares_host.any() * WITHIN_HOST.seconds(local) * (1 + bool(others))
        return Traffic(within + seconds, load / self.link.bytes_per_s, sent, received)
