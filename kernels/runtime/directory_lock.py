"""A lock for file systems that have no flock.

The lock is a directory that holds one file, named after its holder. A process takes it by renaming
a directory of its own to the lock's name, which fails unless that is absent or empty. A dead
holder's file is removed by its unique name, so two who find it dead cannot evict a live one.
"""

import errno
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import xxhash

POLL_SECONDS = 0.05
HEARTBEAT_SECONDS = 2.0  # how often a holder touches its file
STALE_SECONDS = 120.0  # longer than NFS caches a file's times


@contextmanager
def directory_lock(lock: Path, wait: bool) -> Iterator[None]:
    """Raises BlockingIOError if the lock is held and `wait` is false."""
    name = f"{_pid_namespace()}-{os.getpid()}-{uuid4().hex}"
    while not _take(lock, name):
        if not wait:
            raise BlockingIOError(errno.EAGAIN, "another process holds the lock", str(lock))
        time.sleep(POLL_SECONDS)
    released = threading.Event()

    def heartbeat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(lock / name)

    threading.Thread(target=heartbeat, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        with suppress(OSError):  # the next holder may have moved in already
            (lock / name).unlink()
            lock.rmdir()


def _take(lock: Path, name: str) -> bool:
    own = lock.with_name(f".{name}")
    own.mkdir()
    try:
        (own / name).touch()
        now = (own / name).stat().st_mtime  # by the file server's clock, as the heartbeats are
        with suppress(FileNotFoundError):
            for holder in lock.iterdir():
                if _is_dead(holder, now):
                    holder.unlink()
        with suppress(OSError):  # some file systems do not rename over an empty directory
            lock.rmdir()
        own.rename(lock)
    except OSError as error:
        shutil.rmtree(own, ignore_errors=True)
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _is_dead(holder: Path, now: float) -> bool:
    """A process of this host is looked up. One elsewhere is dead once its heartbeat stops."""
    import psutil  # slow to import

    namespace, _, rest = holder.name.partition("-")
    if namespace != _pid_namespace():
        return now - holder.stat().st_mtime > STALE_SECONDS
    try:
        process = psutil.Process(int(rest.partition("-")[0]))
        status = process.status()
    except psutil.NoSuchProcess:
        return True
    if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
        return status == psutil.STATUS_ZOMBIE
    return now - holder.stat().st_mtime > STALE_SECONDS  # another process may have its id now


def _pid_namespace() -> str:
    """Returns a name that is equal for processes which see the same process ids."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
