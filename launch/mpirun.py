"""The mpirun command that starts ranks on this host."""

import os
import shutil
import sys
from pathlib import Path

ALLOW_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def environment() -> dict[str, str]:
    """This process's environment, with this Python's own mpirun first in PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, **(ALLOW_ROOT if os.geteuid() == 0 else {})}


def local_command(ranks: int, *python_arguments: str) -> list[str]:
    mpirun = shutil.which("mpirun", path=environment()["PATH"]) or "mpirun"
    return [mpirun, "-np", str(ranks), "--oversubscribe", sys.executable, *python_arguments]
