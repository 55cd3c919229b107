"""Noticing a rank that has died, frozen or been unplugged, and ending the job without it.

A thread on each rank exchanges beats with rank 0, whatever the rest of the rank is busy with.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from spmd.comm.environment import LOST, LOST_STATUS
from spmd.comm.world import MPI, World

BEAT, AWAY, GONE = b"beat", b"away", b"gone"  # any other message is the news of a loss
LOOKS = 12  # for messages, within the timeout
BEATS = 6
PARTING_SECONDS = 2


class Watchdog:
    def __init__(self, world: World, timeout: float) -> None:
        """All ranks call this together. Rank 0's timeout counts."""
        self._world, self._timeout = world, timeout
        self._peers = list(range(1, world.size)) if world.is_root else [0]
        self._silence = dict.fromkeys(self._peers, 0.0)  # in seconds, of those that are watched
        self._state, self._lock = BEAT, threading.Lock()
        self._sends: list[tuple[MPI.Request, bytes]] = []
        self._gone: list[int] = []
        self._comm: MPI.Comm | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        if world.size > 1 and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread.start()
            comm = world.comm.Dup()
            self._labels, self._timeout = comm.allgather(world.label), comm.bcast(timeout)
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

    def _watch(self) -> None:
        """A look counts as one interval however late it is, so a suspended job is not blamed."""
        since_beat = 0.0
        while not self._stopped.wait(interval := min(self._timeout / LOOKS, 0.25)):
            for peer in self._silence:
                self._silence[peer] += interval
            if (since_beat := since_beat + interval) >= min(self._timeout / BEATS, 1) - 1e-6:
                self._send()
                since_beat = 0
            self._listen()
            # The last beat was seen up to a look late, and the news takes another.
            if lost := [n for n, s in self._silence.items() if s > self._timeout - 2 * interval]:
                who = self._labels[lost[0]] if self._comm else "a rank during the start"
                self._give_up(f"{who}, which was silent for {self._timeout:g} s (--timeout)")

    def _listen(self) -> None:
        status = MPI.Status()
        with suppress(MPI.Exception):
            # A probe that misses is what makes MPI look for new messages.
            while self._comm and any(self._comm.Iprobe(status=status) for _ in range(2)):
                self._comm.Recv(message := bytearray(status.Get_count()), status.source)
                self._silence[status.source] = 0
                if message in (AWAY, GONE):
                    del self._silence[status.source]
                    self._gone += [status.source] * (message == GONE)
                elif message != BEAT:
                    self._exit(message.decode())

    def _send(self, state: bytes | None = None) -> None:
        with self._lock:
            self._state = message = state or self._state
            with suppress(MPI.Exception):
                self._sends = [each for each in self._sends if not each[0].Test()]
            for peer in self._peers:
                with suppress(MPI.Exception):
                    if self._comm:
                        self._sends.append((self._comm.Isend(message, peer), message))

    def _give_up(self, loss: str) -> NoReturn:
        if self._world.rank > 1:
            time.sleep(1)  # rank 1 speaks for all, and mpirun then ends this one, if they can
        os.write(sys.stderr.fileno(), f"\n{LOST}{loss}\n".encode())
        if self._world.is_root:
            self._world.ending.say_farewells(f"it has lost {loss}")
            self._send(loss.encode())
        self._exit(loss)

    def _exit(self, loss: str) -> NoReturn:
        self._world.ending.say_farewells(f"it has lost {loss}")
        time.sleep(0.1)  # for the news to leave
        os._exit(LOST_STATUS)
