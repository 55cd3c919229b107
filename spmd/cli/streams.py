"""Getting partial lines to the user: Open MPI's mpirun holds output back until a newline."""

import os
from contextlib import suppress
from pathlib import Path

from spmd.distributed.mpirun_process import find_starter

OUTPUT_OPTIONS = ("output", "xml", "merge-stderr")


def bypass_mpirun() -> None:
    """Points stdout and stderr straight at mpirun's own terminal or pipe.

    It does nothing if mpirun is on another host, or has options that tag or redirect output.
    """
    if not (starter := find_starter()) or not starter.is_mpirun:
        return
    options = [word for word in starter.options if word.startswith("-")]
    if any(name in option for option in options for name in OUTPUT_OPTIONS):
        return
    with suppress(OSError):
        for stream in (1, 2):
            own, given, target = (
                Path(f"/proc/{pid}/fd/{stream}")
                for pid in (os.getpid(), starter.child.pid, starter.process.pid)
            )
            # A wrapper may have redirected our output.
            reaches_mpirun = own.samefile(given) and (own.is_fifo() or os.isatty(stream))
            # A file needs no streaming, and two writers would overwrite each other in it.
            if reaches_mpirun and not target.is_file():
                direct = os.open(target, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
                os.set_blocking(direct, True)
                os.dup(stream)  # kept open, or mpirun would think us done and end our input
                os.dup2(direct, stream)
                os.close(direct)
