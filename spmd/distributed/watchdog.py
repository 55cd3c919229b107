"""Ends the job when a rank has died, frozen or been unplugged, or when the ranks have stalled.

A thread on each rank exchanges heartbeats with rank 0, whatever the rest of the rank is busy with.
From what the heartbeats say, rank 0 finds two kinds of stall. In a step, no rank makes progress.
Outside a step, as while the model loads, every rank waits for another and none receives data. A
rank that downloads, repacks or compiles is not waiting, so the others may wait for it without end.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from spmd.distributed.environment import LOST, LOST_STATUS
from spmd.distributed.messages import all_gather, broadcast
from spmd.distributed.mpi import MPI, wait_for
from spmd.distributed.world import ABORTING, HANDSHAKE, World

# The heartbeats. Any other message is the description of a loss.
ALIVE = b"beat"  # outside a step
BLOCKED = b"blocked"  # outside a step, and waiting for another rank with no data arriving
MOVED = b"moved"  # in a step, with progress
STUCK = b"stuck"  # in a step, without progress
AWAY = b"away"  # in the user's script, and not to be watched
GONE = b"gone"  # finished

POLLS_PER_TIMEOUT = 12
HEARTBEATS_PER_TIMEOUT = 6
STOP_SECONDS = 2
STALL_TIMEOUTS = 2  # a silent rank stalls the others too, and should be named first


class Watchdog:
    def __init__(self, world: World, timeout: float) -> None:
        """All ranks call this together. Rank 0's timeout applies to all."""
        self._world, self._timeout = world, timeout
        self._peers = list(range(1, world.size)) if world.is_root else [0]
        self._silence = dict.fromkeys(self._peers, 0.0)  # seconds, for each watched peer
        self._state, self._lock = ALIVE, threading.Lock()
        self._sends: list[tuple[MPI.Request, bytes]] = []
        self._gone: list[int] = []
        self._stuck, self._stuck_seconds = set[int](), 0.0  # since any rank made progress
        self._blocked, self._blocked_seconds = set[int](), 0.0  # since all have been blocked
        self._labels, self._unreached = [world.label], set[int]()
        self._comm: MPI.Comm | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        if world.size == 1:
            self._thread.start()
        elif MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread.start()
            self._handshake()
            comm = world.comm.Dup()
            self._labels = all_gather(comm, world.label, str)
            self._timeout = broadcast(comm, timeout, float)
            self._comm = comm

    def leave(self) -> None:
        """Stops being watched, since the user's code might keep this thread from running."""
        self._send(AWAY)

    @contextmanager
    def attending(self) -> Iterator[None]:
        """This rank is watched inside the block, and leaves again after it."""
        self._send(ALIVE)
        try:
            yield
        finally:
            self.leave()

    def stop(self) -> None:
        """Ends the heartbeats. Call it after the last collective."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
            # Some MPIs complain on standard output of any message that nobody has taken.
            self._send(GONE)
            deadline = time.monotonic() + STOP_SECONDS
            while len(self._gone) < len(self._peers) and time.monotonic() < deadline:
                self._receive()
                time.sleep(0.001)
        self._comm, self._sends = None, []

    def _handshake(self) -> None:
        """Tries the link between every two ranks, since heartbeats cross only those of rank 0."""
        comm, others = self._world.comm, set(range(self._world.size)) - {self._world.rank}
        receives = {rank: comm.Irecv(bytearray(), rank, HANDSHAKE) for rank in others}
        self._unreached = others
        sends = [comm.Isend(b"", rank, HANDSHAKE) for rank in others]

        def has_reached_all() -> bool:
            self._unreached = {rank for rank in self._unreached if not receives[rank].Test()}
            return not self._unreached and MPI.Request.Testall(sends)

        wait_for(has_reached_all)

    def _watch(self) -> None:
        """A poll counts as one interval however late it is, so a suspended job is not blamed."""
        since_heartbeat = 0.0
        while not self._stopped.wait(interval := min(self._timeout / POLLS_PER_TIMEOUT, 0.25)):
            for peer in () if self._may_heartbeats_be_queued() else self._silence:
                self._silence[peer] += interval
            since_heartbeat += interval
            if since_heartbeat >= min(self._timeout / HEARTBEATS_PER_TIMEOUT, 1) - 1e-6:
                self._heartbeat()
                since_heartbeat = 0
            self._receive()
            # The last heartbeat was seen up to one poll late, and telling the others takes another.
            if lost := [n for n, s in self._silence.items() if s > self._timeout - 2 * interval]:
                silent = f"which was silent for {self._timeout:g} s (--timeout)"
                if not self._comm:
                    self._give_up_start(silent)
                self._give_up(f"{self._labels[lost[0]]}, {silent}")
            if self._world.is_root:
                self._check_step(interval)
                self._check_deadlock(interval)

    def _may_heartbeats_be_queued(self) -> bool:
        """Returns whether data is arriving, which on a slow link holds heartbeats up.

        Rank 0 allows for that only within one op, since its own replica may go on without a peer.
        """
        progress = self._world.progress
        return progress.is_receiving and not (self._world.is_root and progress.has_advanced)

    def _heartbeat(self) -> None:
        progress = self._world.progress
        if progress.has_moved():
            heartbeat = MOVED
        elif progress.is_stepping:
            heartbeat = STUCK
        else:
            heartbeat = BLOCKED if progress.is_blocked() else ALIVE
        self._record(self._world.rank, heartbeat)
        self._send(heartbeat=heartbeat)

    def _record(self, rank: int, heartbeat: bytes) -> None:
        self._stuck = self._stuck | {rank} if heartbeat == STUCK else self._stuck - {rank}
        self._blocked = self._blocked | {rank} if heartbeat == BLOCKED else self._blocked - {rank}
        if heartbeat == MOVED:
            self._stuck_seconds = 0
        if heartbeat != BLOCKED:
            self._blocked_seconds = 0

    def _check_step(self, interval: float) -> None:
        # A step may wait any time for a rank that is away in its script.
        is_stuck = self._stuck and len(self._silence) == len(self._peers)
        self._stuck_seconds = self._stuck_seconds + interval if is_stuck else 0
        if self._stuck_seconds > (limit := STALL_TIMEOUTS * self._timeout):
            suspects = "the links between the hosts, and " if self._peers else ""
            self._give_up(
                f"a step, which made no progress for {limit:g} s (twice --timeout) on "
                f"{self._names(self._stuck)}; check {suspects}the disk and the device"
            )

    def _check_deadlock(self, interval: float) -> None:
        if self._peers and len(self._blocked) == self._world.size:
            self._blocked_seconds += interval
        if self._blocked_seconds > (limit := STALL_TIMEOUTS * self._timeout):
            self._give_up(
                f"a collective, which made no progress for {limit:g} s (twice --timeout) on "
                f"{self._names(self._blocked)}; check the links between the hosts"
            )

    def _names(self, ranks: set[int]) -> str:
        names = [self._labels[rank] for rank in sorted(ranks)]
        rest = f" and {len(names) - 8} more" if len(names) > 8 else ""
        return ", ".join(names[:8]) + rest

    def _receive(self) -> None:
        status = MPI.Status()
        with suppress(MPI.Exception):
            # A probe that misses is what makes MPI look for new messages.
            while self._comm and any(self._comm.Iprobe(status=status) for _ in range(2)):
                self._comm.Recv(message := bytearray(status.Get_count()), status.source)
                self._silence[status.source] = 0
                self._record(status.source, bytes(message))
                if message in (AWAY, GONE):
                    del self._silence[status.source]
                    self._gone += [status.source] * (message == GONE)
                elif message not in (ALIVE, BLOCKED, MOVED, STUCK):
                    self._exit(message.decode())

    def _send(self, state: bytes | None = None, heartbeat: bytes = ALIVE) -> None:
        with self._lock:
            self._state = state or self._state
            message = heartbeat if self._state == ALIVE else self._state
            with suppress(MPI.Exception):
                self._sends = [each for each in self._sends if not each[0].Test()]
            for peer in self._peers:
                with suppress(MPI.Exception):
                    if self._comm:
                        self._sends.append((self._comm.Isend(message, peer), message))

    def _give_up_start(self, silent: str) -> NoReturn:
        """The lowest rank that knows which link is broken reports it, and mpirun ends the rest."""
        world, unreached = self._world, self._unreached
        time.sleep(min(world.rank, 4) / 2 if unreached else 3 + (not world.is_root))
        link = f"the link from {world.label} to rank {min(unreached)}" if unreached else "a rank"
        loss = f"{link} during the start, {silent}"
        os.write(sys.stderr.fileno(), f"\n{LOST}{loss}\n".encode())
        with suppress(MPI.Exception):
            world.comm.Isend(b"", 0, ABORTING)
        self._exit(loss)

    def _give_up(self, loss: str) -> NoReturn:
        if self._world.rank > 1:
            time.sleep(1)  # so that rank 1 reports first, and mpirun then ends this rank
        os.write(sys.stderr.fileno(), f"\n{LOST}{loss}\n".encode())
        if self._world.is_root:
            self._world.shutdown.run_hooks(f"it has lost {loss}")
            self._send(loss.encode())
        self._exit(loss)

    def _exit(self, loss: str) -> NoReturn:
        self._world.shutdown.run_hooks(f"it has lost {loss}")
        time.sleep(0.1)  # for the last messages to be sent
        os._exit(LOST_STATUS)
