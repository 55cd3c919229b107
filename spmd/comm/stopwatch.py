"""Timing scripts against each other."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from spmd.comm.script import Script
from spmd.distributed.mpi import MPI, blocking

MAX_PLAYS = 200
SHORT_SECONDS = 0.012


def race(comm: MPI.Comm, scripts: Sequence[Script], seconds: float, rounds: int) -> list[float]:
    """Each script's seconds on the slowest rank: the median of rounds in which all take turns.

    A turn lasts `seconds` or more. All ranks call this together, and get the same.
    """
    firsts = [_time(comm, script, 1) for script in scripts]
    # Ranks leave a barrier a trip apart, which would decide a race of single short plays.
    plays = [int(np.clip(seconds / t, 4 if t < SHORT_SECONDS else 1, MAX_PLAYS)) for t in firsts]
    times = [
        [_time(comm, *turn) for turn in zip(scripts, plays, strict=True)] for _ in range(rounds)
    ]
    medians: list[float] = np.median(times, axis=0).tolist()
    return medians


def hidden_fraction(comm: MPI.Comm, script: Script, seconds: float) -> float:
    """How much of a script's time goes if arithmetic runs meanwhile.

    None does where the network's own cost is processor time.
    """
    values = np.ones(20_000)
    laps = int(0.5 * seconds / _slowest(comm, lambda: np.cos(values))) + 1

    def beside_work(waits: bool) -> None:
        script.play(waits=waits)
        for _ in range(4):
            for _ in range(laps):
                np.cos(values)
            script.play(starts=False, waits=False)
        script.play(starts=False)

    pairs = [[_slowest(comm, partial(beside_work, w)) for w in (True, False)] for _ in range(7)]
    after, during = np.median(pairs, axis=0)
    return float(np.clip((after - during) / seconds, 0, 1))


def _time(comm: MPI.Comm, script: Script, plays: int) -> float:
    script.play(0)  # ends it, which takes time once
    return _slowest(comm, lambda: script.play(plays)) / plays


def _slowest(comm: MPI.Comm, work: Callable[[], object]) -> float:
    with blocking:
        comm.Barrier()
    started = time.perf_counter()
    work()
    seconds = np.array([time.perf_counter() - started])
    with blocking:
        comm.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
    return float(seconds[0])
