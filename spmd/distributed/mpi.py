"""mpi4py, imported without starting MPI, and the ways in which a rank waits for other ranks."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import mpi4py

mpi4py.rc(initialize=False, finalize=True)  # World starts MPI
from mpi4py import MPI  # noqa: E402

__all__ = ["MPI", "Wait", "blocking", "split", "split_by_host", "wait_for"]

SPIN_SECONDS = 0.005  # longer than the gap between two decode steps
MAX_SLEEP_SECONDS = 0.005


class Wait(NamedTuple):
    number: int
    thread_id: int


class _Blocking:
    """`with blocking:` goes around every call outside a step that waits for another rank.

    The watchdog ends a job whose ranks all stay inside one. So the block must hold no slow work
    of the rank's own, such as compiling or reading a file.
    """

    def __init__(self) -> None:
        self.current: Wait | None = None
        self._numbers = itertools.count()

    def __enter__(self) -> None:
        self.current = Wait(next(self._numbers), threading.get_native_id())

    def __exit__(self, *_: object) -> None:
        self.current = None


blocking = _Blocking()


def wait_for(is_done: Callable[[], bool]) -> None:
    """Polls until `is_done`. It spins at first, and then sleeps so as not to occupy a core."""
    start = time.monotonic()
    while time.monotonic() - start <= SPIN_SECONDS:
        if is_done():
            return
    with blocking:
        while not is_done():
            time.sleep(min((time.monotonic() - start) / 100, MAX_SLEEP_SECONDS))


def split(comm: MPI.Comm, colour: int, key: int = 0) -> MPI.Intracomm:
    """Returns a communicator of the ranks that give the same `colour`, ordered by `key`."""
    with blocking:
        return MPI.Intracomm(comm.Split(colour, key))


def split_by_host(comm: MPI.Comm) -> MPI.Intracomm:
    """Returns a communicator of the ranks on this rank's host."""
    with blocking:
        return MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED))
