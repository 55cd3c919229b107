"""Running mpirun once, and telling how the job ended, even if mpirun itself never does."""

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

GRACE_SECONDS = 3  # for mpirun, once it has cause to end
MARKS = {"started": STARTED, "finished": FINISHED}
COMPLAINTS = {
    "lost": LOST.encode(),
    "error": b"spmd: error: ",
    "traceback": b"Traceback (most recent call last)",
}


class Outcome(NamedTuple):
    status: int
    is_loss: bool  # of a rank or a host, so that another attempt may do better


def attempt(
    command: Sequence[str],
    variables: Mapping[str, str],
    start_seconds: float,
    stop: threading.Event,
) -> Outcome:
    """Passes on what the job says, and reads it for signs of the end."""
    # A script of the user's may run several of our commands, whose marks then mean nothing.
    signs = COMPLAINTS | (MARKS if start_seconds < math.inf else {})
    seen, tail, deadline = set[str](), b"", time.monotonic() + start_seconds
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, bufsize=0) as job:
        assert job.stderr
        is_open, family = True, set[psutil.Process]()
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
            news = {name for name, sign in signs.items() if sign in tail + data} - seen
            seen, tail = seen | news, (tail + data)[-64:]
            family |= _descendants(job.pid) if news else set()
            if news == {"started"} == seen:
                deadline = math.inf
            elif "lost" in news:
                deadline = time.monotonic() + GRACE_SECONDS
            elif "finished" in news:
                deadline = time.monotonic() + start_seconds
        if (status := job.poll()) is None:
            family |= _descendants(job.pid)
            job.kill()
        for process in family if status != 0 else ():  # such as an ssh to an unplugged host
            with suppress(psutil.Error):
                process.kill()
    if "finished" in seen:
        return Outcome(0, False)  # at worst, the leave-taking went wrong
    if status is None and not seen:
        print(f"spmd: the ranks did not start in {start_seconds:g} s (--timeout)", file=sys.stderr)
    # Once a command has started, it reports its own failures.
    has_failed = "error" in seen or ("traceback" in seen and "started" not in seen)
    is_mistake = has_failed and "lost" not in seen
    status = 1 if status is None else 128 - status if status < 0 else status
    return Outcome(status, bool(status) and not is_mistake and "stopped" not in seen)


def _descendants(pid: int) -> set[psutil.Process]:
    with suppress(psutil.Error):
        return set(psutil.Process(pid).children(recursive=True))
    return set()
