"""The ranks of one pipeline stage, grouped by host, and the scripts of their collectives."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from spmd.comm.algorithms import ALL_GATHERS, ALL_REDUCES, Peers, all_to_all_columns
from spmd.comm.script import Script
from spmd.comm.window import Window
from spmd.comm.wire import Wire
from spmd.distributed.messages import all_gather
from spmd.distributed.mpi import MPI, split, split_by_host
from spmd.kernels import ops
from spmd.kernels.formats import Bytes, Floats


class CollectivePath(NamedTuple):
    """The algorithm and chunk size with which a collective goes between hosts."""

    algorithm: str
    chunk: int = 0  # the most bytes in one message

    def __str__(self) -> str:
        return f"{self.algorithm}/{self.chunk // 1000}k" if self.chunk else self.algorithm


MPI_PATH, SHARED_PATH = CollectivePath("mpi"), CollectivePath("shared")


class Group:
    """A host's ranks combine their data first. Only its leader, the first, uses the network."""

    def __init__(self, comm: MPI.Intracomm, world_rank: int, is_flat: bool) -> None:
        """All of `comm` call this together. If flat, every rank counts as a host."""
        self.comm = comm
        host = MPI.COMM_SELF if is_flat else split_by_host(comm)
        self._ranks = all_gather(comm, world_rank, int)
        self._local = tuple(all_gather(host, comm.rank, int))
        self.hosts = sorted(set(all_gather(comm, self._local, tuple[int, ...])))
        self.is_host_leader = host.rank == 0
        self.host_leaders = split(comm, 0 if self.is_host_leader else MPI.UNDEFINED)
        self.ring = tuple(range(len(self.hosts)))
        self._windows = [Window(host) for _ in range(2 * (host.size > 1))]  # one for each tag

    @property
    def peers(self) -> Peers:
        host_leaders = tuple(self._ranks[members[0]] for members in self.hosts)
        return Peers(host_leaders, self.hosts.index(self._local), self.ring)

    def all_reduce(self, script: Script, x: Floats, wire: Wire, path: CollectivePath) -> None:
        if path == MPI_PATH:
            script.mpi("MPI_Allreduce", _in_place(), x, x.size, MPI.FLOAT, MPI.SUM, self.comm)
            script.sent, script.received = script.sent + x.nbytes, script.received + x.nbytes
            return
        blocks, is_alone = x.reshape(-1, wire.values).view(np.uint8), len(self.hosts) == 1
        window = self._windows[script.player.tag] if self._windows else None
        if window:
            window.reduce(script, blocks, wire.plain, to_all=is_alone)
        if self.is_host_leader and not is_alone:
            self.all_reduce_between_hosts(script, blocks, wire, path)
        if window and not is_alone:
            window.broadcast(script, blocks, wire.plain)

    def all_reduce_between_hosts(
        self, script: Script, blocks: Bytes, wire: Wire, path: CollectivePath
    ) -> None:
        ALL_REDUCES[path.algorithm](
            script, self.peers, blocks, wire, path.chunk // wire.block_bytes
        )

    def all_gather(
        self,
        script: Script,
        x: Floats,
        widths: tuple[int, ...],
        out: Floats,
        wire: Wire,
        path: CollectivePath,
    ) -> None:
        order = list(chain(*self.hosts))
        sizes = [len(x) * wire.size(width) for width in widths]
        starts = dict(zip(order, accumulate((sizes[n] for n in order), initial=0), strict=False))
        whole, me = script.stage("pieces", sum(sizes)), self.comm.rank
        pieces = [whole[starts[n] :][:size] for n, size in enumerate(sizes)]
        script.encode(x.view(np.uint8), pieces[me].reshape(len(x), -1), wire)
        if path == MPI_PATH:
            counts, places = np.array([sizes, [starts[n] for n in range(len(sizes))]], np.int32)
            into = whole, counts, places, MPI.BYTE
            script.mpi("MPI_Allgatherv", _in_place(), 0, MPI.BYTE, *into, self.comm)
            script.sent += sizes[me]
            script.received += len(whole) - sizes[me]
        elif len(self.hosts) == 1:
            members = Peers(tuple(self._ranks), me, self._local)
            ALL_GATHERS["direct"](script, members, whole, [0, *accumulate(sizes)], len(whole) + 1)
        elif self.is_host_leader:
            for member in self._local[1:]:
                script.receive(self._ranks[member], pieces[member])
            script.wait_all()
            borders = [*(starts[members[0]] for members in self.hosts), len(whole)]
            self.all_gather_between_hosts(script, whole, borders, path)
            for member in self._local[1:]:
                script.send(self._ranks[member], whole)
        else:
            script.wait(script.send(self._ranks[self._local[0]], pieces[me]))
            script.wait(script.receive(self._ranks[self._local[0]], whole))
        for piece, start, width in zip(pieces, accumulate(widths, initial=0), widths, strict=False):
            columns = out[:, start : start + width].view(np.uint8)
            script.decode(piece.reshape(len(x), -1), columns, wire)

    def all_gather_between_hosts(
        self, script: Script, whole: Bytes, borders: Sequence[int], path: CollectivePath
    ) -> None:
        ALL_GATHERS[path.algorithm](script, self.peers, whole, borders, path.chunk)

    def all_to_all(
        self, script: Script, op: ops.AllToAll, x: Floats, out: Floats, wire: Wire
    ) -> None:
        """Its members send to each other directly, whatever their hosts."""
        ranks = tuple(self._ranks[member] for member in op.members)
        peers = Peers(ranks, op.members.index(self.comm.rank), tuple(range(len(ranks))))
        sent = [x[:, columns.start : columns.stop].view(np.uint8) for columns in op.columns]
        borders = pairwise(accumulate(op.widths, initial=0))
        received = [out[:, start:stop].view(np.uint8) for start, stop in borders]
        all_to_all_columns(script, peers, sent, received, wire)

    def close(self) -> None:
        for window in self._windows:
            window.close()


def _in_place() -> int:
    return MPI.Get_address(MPI.IN_PLACE)
