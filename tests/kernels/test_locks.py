"""Locks between real processes, with flock and on a file system that lacks it."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from spmd.kernels.runtime import directory_lock
from spmd.kernels.runtime.caching import locked
from support import jobs

PRELUDE = """
import fcntl, sys, time
from pathlib import Path
from spmd.kernels.runtime.caching import locked
path, number = Path(sys.argv[1]), int(sys.argv[2])
def refuse(*_):
    raise OSError(number, "no locks")
if number:
    fcntl.flock = refuse
"""
HOLD = "with locked(path):\n    print(flush=True)\n    sys.stdin.read()"
COUNT = """
for _ in range(15):
    with locked(path):
        count = int(path.read_text())
        time.sleep(0.002)
        path.write_text(str(count + 1))
"""
NO_LOCKS = [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524]


@pytest.fixture
def start(number, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(number, "no locks")

    if number:
        monkeypatch.setattr(fcntl, "flock", refuse)
    return lambda script: subprocess.Popen(
        [sys.executable, "-c", PRELUDE + script, tmp_path / "file", str(number)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


@pytest.mark.parametrize("number", [0, errno.ENOLCK])
def test_one_process_holds_the_lock_at_a_time(start, tmp_path):
    (path := tmp_path / "file").write_text("0")
    for process in [start(COUNT) for _ in range(3)]:
        process.communicate()
    assert path.read_text() == "45" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("number", [0, *NO_LOCKS])
def test_a_lock_is_refused_until_its_holder_is_killed(start, tmp_path):
    with start(HOLD) as holder:
        assert holder.stdout.readline()
        with pytest.raises(BlockingIOError), locked(tmp_path / "file", wait=False):
            pass
        holder.kill()
    with locked(tmp_path / "file", wait=False):
        pass
    assert not list(tmp_path.iterdir())


def test_a_holder_on_another_host_keeps_the_lock_while_its_heart_beats(tmp_path, monkeypatch):
    lock = tmp_path / "lock"
    monkeypatch.setattr(directory_lock, "HEARTBEAT_SECONDS", 0.01)
    with directory_lock.directory_lock(lock, False):
        (holder,) = lock.iterdir()
        os.utime(holder, (0, 0))
        jobs.until(lambda: holder.stat().st_mtime > 0)
        holder = holder.rename(lock / "elsewhere-1-a")
    with pytest.raises(BlockingIOError), directory_lock.directory_lock(lock, False):
        pass
    os.utime(holder, (0, 0))
    with directory_lock.directory_lock(lock, False):
        assert not holder.exists()
