"""Runs mpirun once, and reports how the job ended, even if mpirun itself hangs."""

import math
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from spmd.distributed.environment import FINISHED, LOST, STARTED

GRACE_SECONDS = 3  # for mpirun to exit after a signal or a lost rank, before it is killed
PROGRESS_MARKERS = {"started": STARTED, "finished": FINISHED}
FAILURE_MARKERS = {
    "lost": LOST.encode(),
    "error": b"spmd: error: ",
    "traceback": b"Traceback (most recent call last)",
}


class Outcome(NamedTuple):
    status: int
    lost_rank: bool  # a rank or a host was lost, so a restart may succeed


def attempt(
    command: Sequence[str],
    variables: Mapping[str, str],
    start_seconds: float,
    stop: threading.Event,
) -> Outcome:
    """Runs the job, forwards its stderr, and watches that for markers of progress and failure."""
    # A script of the user's may run several of our commands, whose markers then mean nothing.
    markers = FAILURE_MARKERS | (PROGRESS_MARKERS if start_seconds < math.inf else {})
    seen, tail, deadline = set[str](), b"", time.monotonic() + start_seconds
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, bufsize=0) as job:
        assert job.stderr
        is_open, descendants = True, set[psutil.Process]()
        while time.monotonic() < deadline:
            if stop.is_set() and "stopped" not in seen:
                seen.add("stopped")
                job.terminate()
                deadline = time.monotonic() + GRACE_SECONDS
            has_ended = job.poll() is not None
            if not select.select([job.stderr] * is_open, [], [], 0.02 * (not has_ended))[0]:
                if has_ended:
                    break
                continue
            is_open = bool(data := os.read(job.stderr.fileno(), 1 << 16))
            sys.stderr.buffer.write(data.replace(STARTED, b"").replace(FINISHED, b""))
            sys.stderr.flush()
            new = {name for name, marker in markers.items() if marker in tail + data} - seen
            seen, tail = seen | new, (tail + data)[-64:]
            descendants |= _descendants(job.pid) if new else set()
            if new == {"started"} == seen:
                deadline = math.inf
            elif "lost" in new:
                deadline = time.monotonic() + GRACE_SECONDS
            elif "finished" in new:
                deadline = time.monotonic() + start_seconds
        if (status := job.poll()) is None:
            descendants |= _descendants(job.pid)
            job.kill()
        for process in descendants if status != 0 else ():  # such as an ssh to an unplugged host
            with suppress(psutil.Error):
                process.kill()
    if "finished" in seen:
        return Outcome(0, False)  # the work is done, even if MPI's shutdown then failed
    if status is None and not seen:
        print(f"spmd: the ranks did not start in {start_seconds:g} s (--timeout)", file=sys.stderr)
    # Once a command has started, it reports its own failures.
    has_failed = "error" in seen or ("traceback" in seen and "started" not in seen)
    is_own_failure = has_failed and "lost" not in seen
    if status is None:
        status = 1
    elif status < 0:  # killed by a signal, which a shell reports as 128 plus its number
        status = 128 - status
    return Outcome(status, bool(status) and not is_own_failure and "stopped" not in seen)


def _descendants(pid: int) -> set[psutil.Process]:
    with suppress(psutil.Error):
        return set(psutil.Process(pid).children(recursive=True))
    return set()
