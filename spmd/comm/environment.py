"""What can be known and set before MPI starts."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

# What spmd-launch and its ranks agree on. It reads their standard error, and hides the two marks.
JOB_VARIABLE = "SPMD_JOB"
STARTED, FINISHED = b"\x02\n", b"\x03\n"
LOST, LOST_STATUS = "spmd: error: lost ", 75


def tell_launcher(mark: bytes) -> None:
    if JOB_VARIABLE in os.environ:
        os.write(sys.stderr.fileno(), mark)


def launch_rank() -> int | None:
    """This process's rank, if a launcher started it."""
    return next((int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ), None)


def launch_size() -> int | None:
    """How many ranks a launcher says that it started."""
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if name in os.environ), None)


def under_open_mpi() -> bool:
    return "OMPI_COMM_WORLD_RANK" in os.environ


@contextmanager
def open_mpi_defaults() -> Iterator[None]:
    """Around MPI's start. A user's own settings win, and other MPIs ignore these."""
    # Without yielding, ranks that share a core spin away a whole time slice per collective.
    settings = {"mpi_yield_when_idle": "1"}
    # Our windows are all shared memory. UCX, when asked about them, prints errors.
    settings["osc"] = "^ucx"
    # The wheel spends a second looking for fabrics. A site's own MPI may really have them.
    if launch_rank() is None:
        settings["btl"] = "self"
    elif os.environ.get("OMPI_LIBDIR_LOC") == f"{sys.prefix}/lib":
        settings["btl"] = "^ofi"
    named = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    added = {name: value for name, value in named.items() if name not in os.environ}
    os.environ.update(added)
    yield
    for name in added:  # they would mislead an mpirun that this process starts
        del os.environ[name]
