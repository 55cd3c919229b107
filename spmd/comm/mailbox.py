"""Python objects passed between two ranks, around the steps."""

import pickle
import time
from collections.abc import Iterable
from enum import IntEnum, auto
from typing import Any

from spmd.comm.world import MPI, wait_for


class Topic(IntEnum):
    ORDER = auto()
    READOUT = auto()
    ANSWER = auto()
    WORK = auto()  # between the leaders of replicas
    SHARD = auto()


class Mailbox:
    def __init__(self, comm: MPI.Comm) -> None:
        self._comm = comm
        self._under_way: list[tuple[MPI.Request, bytes]] = []
        self.sent = self.received = 0  # bytes, so far
        self.waited = 0.0  # seconds for parts of a step, so far

    def post(self, ranks: Iterable[int], topic: Topic, value: object) -> None:
        """Never waits."""
        self._under_way = [each for each in self._under_way if not each[0].Test()]
        data = b""
        for rank in ranks:
            data = data or pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
            self._under_way.append((self._comm.Isend(data, rank, topic), data))
            self.sent += len(data)

    def has(self, rank: int, topic: Topic) -> bool:
        # A probe that misses is what makes MPI look for new messages.
        return any(self._comm.Iprobe(rank, topic) for _ in range(2))

    def take(self, rank: int, topic: Topic) -> Any:
        started, status = time.perf_counter(), MPI.Status()
        wait_for(lambda: self._comm.Iprobe(rank, topic, status))
        data = bytearray(status.Get_count())
        self._comm.Recv(data, rank, topic)
        self.received += len(data)
        self.waited += (time.perf_counter() - started) * (topic in (Topic.READOUT, Topic.ANSWER))
        return pickle.loads(data)

    def flush(self) -> None:
        wait_for(lambda: MPI.Request.Testall([request for request, _ in self._under_way]))
        self._under_way.clear()
