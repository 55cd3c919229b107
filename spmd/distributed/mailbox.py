"""Point-to-point messages between ranks, such as steps to run and sampled tokens.

MPI moves a long message only while its sender is in an MPI call. So a sender either waits for a
rank that is about to receive, or leaves the message to a thread that polls MPI until it is sent.
"""

import threading
import time
from collections.abc import Collection, Iterable
from enum import IntEnum, auto
from typing import TYPE_CHECKING

from spmd.distributed.messages import decode, encode
from spmd.distributed.mpi import MPI, blocking, wait_for

if TYPE_CHECKING:
    from typing_extensions import TypeForm

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.0002, 0.005


class Topic(IntEnum):
    COMMAND = auto()  # from a replica's leader to its other ranks
    SAMPLING = auto()  # among the ranks that sample together
    RESULT = auto()  # a step's results, from the sampling rank to the leader
    WORK = auto()  # between the leaders of replicas
    SHARD = auto()  # weights for a rank that lacks the model


class Mailbox:
    def __init__(self, comm: MPI.Comm) -> None:
        self._comm = comm
        self._pending: list[tuple[MPI.Request, bytes]] = []
        self._lock = threading.Lock()  # two threads must not test one request
        self._is_polling, self._posted_at = False, 0.0
        self._may_poll = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.sent = self.received = 0  # bytes, so far
        self.waited = 0.0  # seconds spent waiting for the sampler's messages, so far

    def post(
        self, ranks: Iterable[int], topic: Topic, value: object, ready: Collection[int] = ()
    ) -> None:
        """Sends `value`. It waits only for the ranks in `ready`, which must be about to receive."""
        data = b""
        awaited: list[MPI.Request] = []
        others: list[tuple[MPI.Request, bytes]] = []
        for rank in ranks:
            data = data or encode(value)
            request = self._comm.Isend(data, rank, topic)
            self.sent += len(data)
            # The ranks that sample together have all just ended the same step.
            if rank in ready or topic == Topic.SAMPLING:
                awaited.append(request)
            elif not request.Test():
                others.append((request, data))
        if others:
            self._send_in_background(others)
        if awaited:
            wait_for(lambda: MPI.Request.Testall(awaited))

    def has(self, rank: int, topic: Topic) -> bool:
        # A probe that misses is what makes MPI look for new messages.
        return any(self._comm.Iprobe(rank, topic) for _ in range(2))

    def take[T](self, rank: int, topic: Topic, kind: "TypeForm[T]") -> T:
        started, status = time.perf_counter(), MPI.Status()
        wait_for(lambda: self._comm.Iprobe(rank, topic, status))
        data = bytearray(status.Get_count())
        with blocking:
            self._comm.Recv(data, rank, topic)
        self.received += len(data)
        if topic in (Topic.SAMPLING, Topic.RESULT):
            self.waited += time.perf_counter() - started
        return decode(data, kind)

    def flush(self) -> None:
        wait_for(self._advance)

    def close(self) -> None:
        """Stops moving messages, since no thread may call MPI while it is finalised."""
        with self._lock:
            self._may_poll = False

    def _advance(self) -> bool:
        """Returns whether every message has been sent."""
        with self._lock:
            return self._drop_sent()

    def _drop_sent(self) -> bool:
        self._pending = [each for each in self._pending if not each[0].Test()]
        return not self._pending

    def _send_in_background(self, sends: list[tuple[MPI.Request, bytes]]) -> None:
        with self._lock:
            self._pending += sends
            self._posted_at = time.monotonic()
            if not self._may_poll:
                self._drop_sent()
            elif not self._is_polling:
                self._is_polling = True
                threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        while True:
            waited = time.monotonic() - self._posted_at
            time.sleep(min(MIN_POLL_SECONDS + waited / 100, MAX_POLL_SECONDS))
            with self._lock:
                if not self._may_poll or self._drop_sent():
                    self._is_polling = False
                    return
