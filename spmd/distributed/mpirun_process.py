"""Finds Open MPI's mpirun, or its daemon, among a rank's ancestors, past any wrapper scripts."""

import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import psutil

from spmd.distributed.environment import under_open_mpi

MPIRUNS = "prterun", "orterun", "mpirun", "mpiexec"
DAEMONS = "prted", "prte", "orted"


class Starter(NamedTuple):
    process: psutil.Process
    child: psutil.Process  # the outermost wrapper, or else this process
    is_mpirun: bool
    options: list[str]  # mpirun's arguments, up to the program


def find_starter() -> Starter | None:
    if not under_open_mpi():
        return None
    with suppress(psutil.Error):
        child = psutil.Process()
        while parent := child.parent():
            if (name := parent.name().partition(".")[0]) in MPIRUNS + DAEMONS:
                return Starter(parent, child, name in MPIRUNS, _options(parent))
            child = parent
    return None


def started_program() -> str:
    """Returns the name of the program that mpirun started, which may have exec'd this one."""
    return Path(os.environ.get("OMPI_COMMAND", "")).name


def _options(process: psutil.Process) -> list[str]:
    program = started_program()
    return list(takewhile(lambda word: Path(word).name != program, process.cmdline()[1:]))
