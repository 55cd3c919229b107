"""mpi4py, imported without starting MPI, and a way to wait for it without burning a core."""

import time
from collections.abc import Callable

import mpi4py

mpi4py.rc(initialize=False, finalize=True)  # World starts MPI
from mpi4py import MPI  # noqa: E402

__all__ = ["MPI", "wait_for"]

SPIN_SECONDS = 0.005


def wait_for(is_done: Callable[[], bool]) -> None:
    """Spins for as long as the gap between two steps may last, and then sleeps between tries."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > SPIN_SECONDS:
            time.sleep(min(waited / 100, 0.005))
