"""Timing scripts against each other."""

import time
from collections.abc import Sequence

import numpy as np

from spmd.comm.script import Script
from spmd.comm.world import MPI

MOST_PLAYS = 200


def race(comm: MPI.Comm, scripts: Sequence[Script], seconds: float, rounds: int) -> list[float]:
    """Each script's seconds on the slowest rank: the median of rounds in which all take turns.

    A turn lasts about `seconds`, or one play. All ranks call this together, and get the same.
    """
    plays = [int(np.clip(seconds / _time(comm, script, 1), 1, MOST_PLAYS)) for script in scripts]
    times = [
        [_time(comm, *turn) for turn in zip(scripts, plays, strict=True)] for _ in range(rounds)
    ]
    medians: list[float] = np.median(times, axis=0).tolist()
    return medians


def _time(comm: MPI.Comm, script: Script, plays: int) -> float:
    script.play(0)  # ends it, which takes time once
    comm.Barrier()
    started = time.perf_counter()
    script.play(plays)
    seconds = np.array([(time.perf_counter() - started) / plays])
    comm.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
    return float(seconds[0])
