"""Getting partial lines to the user: Open MPI's mpirun holds output back until a newline."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from spmd.comm.environment import under_open_mpi

LAUNCHERS = ("prterun", "mpirun", "mpiexec")
OUTPUT_OPTIONS = ("output", "xml", "merge-stderr")


def bypass_mpirun() -> None:
    """Writes straight to mpirun's terminal or pipe, if it is on this host and has no own plans."""
    with suppress(OSError, psutil.Error):
        parent = psutil.Process(os.getppid())
        if not under_open_mpi() or parent.name() not in LAUNCHERS:
            return
        own = len(psutil.Process().cmdline())
        options = [word for word in parent.cmdline()[:-own] if word.startswith("-")]
        if any(name in option for option in options for name in OUTPUT_OPTIONS):
            return
        for stream in (1, 2):
            target = Path(f"/proc/{parent.pid}/fd/{stream}")
            # A file needs no streaming, and two writers would overwrite each other in it.
            if not target.is_file():
                direct = os.open(target, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
                os.set_blocking(direct, True)
                os.dup(stream)  # kept open, or mpirun would think us done and end our input
                os.dup2(direct, stream)
                os.close(direct)
