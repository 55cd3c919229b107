"""Times scripts across ranks."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spmd.comm.script import Script
from spmd.distributed.mpi import MPI, blocking

MAX_REPEATS = 200
SHORT_SECONDS = 0.002
POLLS = 16  # of a transfer beside work; each moves it on by about one message


def time_scripts(
    comm: MPI.Comm, scripts: Sequence[Script], seconds: float, rounds: int, lag: float = 0
) -> list[float]:
    """Returns each script's seconds on the slowest rank, as the median of interleaved rounds.

    A round repeats a script for about `seconds`. All ranks call this together, and get the same.
    The ranks take turns to start `lag` seconds late, as in a step, and that wait is not counted.
    """
    firsts = [_time(comm, script, 1) for script in scripts]
    # Ranks leave a barrier at different times, which would outweigh a single short run.
    plays = [int(np.clip(seconds / t, 4 if t < SHORT_SECONDS else 1, MAX_REPEATS)) for t in firsts]
    runs = list(zip(scripts, plays, strict=True))
    times = [[_time(comm, *run, lag) for run in runs] for _ in range(rounds)]
    medians: list[float] = np.median(times, axis=0).tolist()
    return medians


def overlap_fraction(comm: MPI.Comm, script: Script, seconds: float) -> float:
    """Returns the fraction of a script's time that is saved by computing while it runs.

    Nothing is saved where the network's own cost is processor time.
    """
    values = np.ones(5_000)
    laps = int(2 * seconds / POLLS / _slowest(comm, lambda: np.cos(values))) + 1

    def beside_work(waits: bool) -> None:
        script.play(waits=waits)
        for _ in range(POLLS):
            for _ in range(laps):
                np.cos(values)
            script.play(starts=False, waits=False)
        script.play(starts=False)

    pairs = [[_slowest(comm, partial(beside_work, w)) for w in (True, False)] for _ in range(5)]
    after, during = np.median(pairs, axis=0)
    return float(np.clip((after - during) / seconds, 0, 1))


def _time(comm: MPI.Comm, script: Script, plays: int, lag: float = 0) -> float:
    def with_stragglers() -> None:
        for n in range(plays):
            until = time.perf_counter() + lag * (n % comm.size == comm.rank)
            while time.perf_counter() < until:
                pass
            script.play()

    script.play(0)  # builds its table, which must not be timed
    work = with_stragglers if lag else partial(script.play, plays)
    return max(_slowest(comm, work) / plays - lag, lag / 2)  # noise must not make it negative


def _slowest(comm: MPI.Comm, work: Callable[[], object]) -> float:
    with blocking:
        comm.Barrier()
    started = time.perf_counter()
    work()
    seconds = np.array([time.perf_counter() - started])
    with blocking:
        comm.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
    return float(seconds[0])
