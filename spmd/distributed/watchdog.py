"""Ending the job when a rank has died, frozen or been unplugged, or a step has stopped.

A thread on each rank exchanges beats with rank 0, whatever the rest of the rank is busy with.
A beat also says whether the rank is in a step, and whether it has got anything done.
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
from spmd.distributed.world import ABORTING, GREETING, World

BEAT, MOVED, STUCK = b"beat", b"moved", b"stuck"  # outside a step; with progress; without any
AWAY, GONE = b"away", b"gone"  # any other message is the news of a loss
LOOKS = 12  # for messages, within the timeout
BEATS = 6
PARTING_SECONDS = 2
STALL_TIMEOUTS = 2  # a silent rank stalls the others too, and should be named first


class Watchdog:
    def __init__(self, world: World, timeout: float) -> None:
        """All ranks call this together. Rank 0's timeout counts."""
        self._world, self._timeout = world, timeout
        self._peers = list(range(1, world.size)) if world.is_root else [0]
        self._silence = dict.fromkeys(self._peers, 0.0)  # in seconds, of those that are watched
        self._state, self._lock = BEAT, threading.Lock()
        self._sends: list[tuple[MPI.Request, bytes]] = []
        self._gone: list[int] = []
        self._stuck, self._stalled = set[int](), 0.0  # ranks; seconds since any rank moved
        self._labels, self._unheard = [world.label], set[int]()
        self._comm: MPI.Comm | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        if world.size == 1:
            self._thread.start()
        elif MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread.start()
            self._greet()
            comm = world.comm.Dup()
            self._labels = all_gather(comm, world.label, str)
            self._timeout = broadcast(comm, timeout, float)
            self._comm = comm

    def leave(self) -> None:
        """Before code that is not ours, which might keep the beats' thread from running."""
        self._send(AWAY)

    @contextmanager
    def attending(self) -> Iterator[None]:
        self._send(BEAT)
        try:
            yield
        finally:
            self.leave()

    def stop(self) -> None:
        """After the last collective."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
            # Some MPIs complain on standard output of any message that nobody has taken.
            self._send(GONE)
            deadline = time.monotonic() + PARTING_SECONDS
            while len(self._gone) < len(self._peers) and time.monotonic() < deadline:
                self._listen()
                time.sleep(0.001)
        self._comm, self._sends = None, []

    def _greet(self) -> None:
        """Tries the link between every two ranks, since beats cross only those of rank 0."""
        comm, others = self._world.comm, set(range(self._world.size)) - {self._world.rank}
        greetings = {rank: comm.Irecv(bytearray(), rank, GREETING) for rank in others}
        self._unheard = others
        sends = [comm.Isend(b"", rank, GREETING) for rank in others]

        def has_heard_all() -> bool:
            self._unheard = {rank for rank in self._unheard if not greetings[rank].Test()}
            return not self._unheard and MPI.Request.Testall(sends)

        wait_for(has_heard_all)

    def _watch(self) -> None:
        """A look counts as one interval however late it is, so a suspended job is not blamed."""
        since_beat = 0.0
        while not self._stopped.wait(interval := min(self._timeout / LOOKS, 0.25)):
            for peer in () if self._may_beats_be_queued() else self._silence:
                self._silence[peer] += interval
            if (since_beat := since_beat + interval) >= min(self._timeout / BEATS, 1) - 1e-6:
                self._beat()
                since_beat = 0
            self._listen()
            # The last beat was seen up to a look late, and the news takes another.
            if lost := [n for n, s in self._silence.items() if s > self._timeout - 2 * interval]:
                silent = f"which was silent for {self._timeout:g} s (--timeout)"
                if not self._comm:
                    self._give_up_start(silent)
                self._give_up(f"{self._labels[lost[0]]}, {silent}")
            if self._world.is_root:
                self._check_stall(interval)

    def _may_beats_be_queued(self) -> bool:
        """On a slow link, beats wait behind a step's data.

        Rank 0 allows for that only within one op, since its own replica may go on without a peer.
        """
        progress = self._world.progress
        return progress.is_receiving and not (self._world.is_root and progress.has_advanced)

    def _beat(self) -> None:
        progress = self._world.progress
        beat = MOVED if progress.has_moved() else STUCK if progress.is_stepping else BEAT
        self._note(self._world.rank, beat)
        self._send(beat=beat)

    def _note(self, rank: int, beat: bytes) -> None:
        self._stuck = self._stuck | {rank} if beat == STUCK else self._stuck - {rank}
        if beat == MOVED:
            self._stalled = 0

    def _check_stall(self, interval: float) -> None:
        # A step may wait any time for a rank that is away in its script.
        is_due = self._stuck and len(self._silence) == len(self._peers)
        self._stalled = self._stalled + interval if is_due else 0
        if self._stalled > (limit := STALL_TIMEOUTS * self._timeout):
            names = [self._labels[rank] for rank in sorted(self._stuck)]
            who = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
            suspects = "the links between the hosts, and " * bool(self._peers)
            self._give_up(
                f"a step, which made no progress for {limit:g} s (twice --timeout) on {who}; "
                f"check {suspects}the disk and the device"
            )

    def _listen(self) -> None:
        status = MPI.Status()
        with suppress(MPI.Exception):
            # A probe that misses is what makes MPI look for new messages.
            while self._comm and any(self._comm.Iprobe(status=status) for _ in range(2)):
                self._comm.Recv(message := bytearray(status.Get_count()), status.source)
                self._silence[status.source] = 0
                self._note(status.source, bytes(message))
                if message in (AWAY, GONE):
                    del self._silence[status.source]
                    self._gone += [status.source] * (message == GONE)
                elif message not in (BEAT, MOVED, STUCK):
                    self._exit(message.decode())

    def _send(self, state: bytes | None = None, beat: bytes = BEAT) -> None:
        with self._lock:
            self._state = state or self._state
            message = beat if self._state == BEAT else self._state
            with suppress(MPI.Exception):
                self._sends = [each for each in self._sends if not each[0].Test()]
            for peer in self._peers:
                with suppress(MPI.Exception):
                    if self._comm:
                        self._sends.append((self._comm.Isend(message, peer), message))

    def _give_up_start(self, silent: str) -> NoReturn:
        """The lowest rank that knows which link is broken speaks, and mpirun ends the others."""
        world, unheard = self._world, self._unheard
        time.sleep(min(world.rank, 4) / 2 if unheard else 3 + (not world.is_root))
        link = f"the link from {world.label} to rank {min(unheard)}" if unheard else "a rank"
        loss = f"{link} during the start, {silent}"
        os.write(sys.stderr.fileno(), f"\n{LOST}{loss}\n".encode())
        with suppress(MPI.Exception):
            world.comm.Isend(b"", 0, ABORTING)
        self._exit(loss)

    def _give_up(self, loss: str) -> NoReturn:
        if self._world.rank > 1:
            time.sleep(1)  # rank 1 speaks for all, and mpirun then ends this one, if they can
        os.write(sys.stderr.fileno(), f"\n{LOST}{loss}\n".encode())
        if self._world.is_root:
            self._world.shutdown.run_hooks(f"it has lost {loss}")
            self._send(loss.encode())
        self._exit(loss)

    def _exit(self, loss: str) -> NoReturn:
        self._world.shutdown.run_hooks(f"it has lost {loss}")
        time.sleep(0.1)  # for the news to leave
        os._exit(LOST_STATUS)
