"""Reduce and broadcast among the ranks of one host, through shared memory."""

import numpy as np

from spmd.comm.algorithms import cut
from spmd.comm.native.abi import BarrierArgs
from spmd.comm.script import Script
from spmd.comm.wire import Wire
from spmd.distributed.mpi import MPI, blocking
from spmd.kernels.formats import Bytes
from spmd.kernels.runtime.abi import Kernel, pointer

BARRIER = Kernel("spmd.comm.native.player:barrier")
SLOT_BYTES = 1 << 17  # larger sums go in chunks, and so stay in the processors' caches
COUNTER_BYTES = 128


class Window:
    """A slot for each rank's part, and one for their sum. The host's ranks make it together."""

    def __init__(self, host: MPI.Intracomm) -> None:
        self._me, self._ranks = host.rank, host.size
        size = COUNTER_BYTES + (host.size + 1) * SLOT_BYTES
        with blocking:
            self._window = MPI.Win.Allocate_shared(0 if host.rank else size, comm=host)
        memory: Bytes = np.asarray(self._window.Shared_query(0)[0])[:size]
        self._arrivals, self._slots = memory[:COUNTER_BYTES], memory[COUNTER_BYTES:]
        self._awaited = np.zeros(1, np.int64)
        self._arrivals[:] = 0
        with blocking:
            host.Barrier()

    def reduce(self, script: Script, x: Bytes, wire: Wire, to_all: bool) -> None:
        """Sums [blocks, bytes] of f32 in rank order, for all ranks or for the leader alone."""
        slots, wanted = self._slots.reshape(self._ranks + 1, -1, x.shape[1]), to_all or not self._me
        for chunk in cut(range(len(x)), slots.shape[1]):
            count = len(x[chunk])
            own = slice(count * self._me // self._ranks, count * (self._me + 1) // self._ranks)
            script.convert(x[chunk], wire, slots[self._me, :count], wire)
            self._barrier(script)
            script.convert(slots[:-1, own], wire, slots[-1, own], wire)
            self._barrier(script)
            if wanted:
                script.convert(slots[-1, :count], wire, x[chunk], wire)
        script.sent += x.nbytes
        script.received += x.nbytes * wanted

    def broadcast(self, script: Script, x: Bytes, wire: Wire) -> None:
        """Copies the host leader's `x` to the other ranks."""
        slot = self._slots[-SLOT_BYTES:].reshape(-1, x.shape[1])
        for chunk in cut(range(len(x)), len(slot)):
            if self._me == 0:
                script.convert(x[chunk], wire, slot[: len(x[chunk])], wire)
            self._barrier(script)
            if self._me > 0:
                script.convert(slot[: len(x[chunk])], wire, x[chunk], wire)
            self._barrier(script)
        script.received += x.nbytes * (self._me > 0)

    def close(self) -> None:
        with blocking:
            self._window.Free()

    def _barrier(self, script: Script) -> None:
        done = script.player.done
        args = BarrierArgs(
            pointer(self._arrivals), pointer(self._awaited), self._ranks, pointer(done)
        )
        script.kernel(BARRIER, args, first=1)
        script.kernel(BARRIER, args, done=done)
