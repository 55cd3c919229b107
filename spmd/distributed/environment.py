"""Environment variables: what a launcher says about the job, and the defaults that MPI gets."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
LOCAL_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS": "PMI_SIZE",
}
# Each network transport listens on every interface, even if all ranks share memory.
NO_NETWORK = {
    "OMPI_MCA_btl": "^tcp,ofi,uct,usnic,openib",
    "OMPI_MCA_pml": "ob1",
    "UCX_TLS": "self,sm",  # for MPICH
}

# spmd-launch sets this variable, and watches the ranks' standard error for the marks below.
# It does not show STARTED and FINISHED to the user.
JOB_VARIABLE = "SPMD_JOB"
STARTED, FINISHED = b"\x02\n", b"\x03\n"
LOST, LOST_STATUS = "spmd: error: lost ", 75


def tell_launcher(mark: bytes) -> None:
    if JOB_VARIABLE in os.environ:
        os.write(sys.stderr.fileno(), mark)


def launch_rank() -> int | None:
    """Returns this process's rank, if a launcher started it."""
    return next((int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ), None)


def launch_size() -> int | None:
    """Returns how many ranks the launcher says that it started, if there is one."""
    return next((int(os.environ[name]) for name in SIZE_VARIABLES if name in os.environ), None)


def under_open_mpi() -> bool:
    return "OMPI_COMM_WORLD_RANK" in os.environ


def is_on_one_host() -> bool:
    """Returns whether the launcher, if there is one, has put every rank on this host."""
    for local, size in LOCAL_SIZE_VARIABLES.items():
        if local in os.environ:
            return os.environ[local] == os.environ.get(size)
    if "SLURM_STEP_NUM_NODES" in os.environ:
        return os.environ["SLURM_STEP_NUM_NODES"] == "1"
    return not any(name in os.environ for name in RANK_VARIABLES if name != "SLURM_PROCID")


@contextmanager
def mpi_defaults() -> Iterator[None]:
    """Sets our defaults while MPI starts. Variables that the user has set take precedence."""
    # Without yielding, ranks that share a core spin away a whole time slice per collective.
    settings = {"OMPI_MCA_mpi_yield_when_idle": "1"}
    # Our windows are all shared memory. UCX, when asked about them, prints errors.
    settings["OMPI_MCA_osc"] = "^ucx"
    if is_on_one_host():
        settings |= NO_NETWORK
    elif os.environ.get("OMPI_LIBDIR_LOC") == f"{sys.prefix}/lib":
        # The wheel spends a second looking for fabrics. A site's own MPI may really have them.
        settings["OMPI_MCA_btl"] = "^ofi"
    if launch_rank() is None:
        settings["OMPI_MCA_btl"] = "self"
    before = {name: os.environ.get(name) for name in settings}
    for name, value in settings.items():
        own = before[name]
        if own is None:
            os.environ[name] = value
        elif own.startswith("^") and value.startswith("^"):  # both are lists of what to leave out
            os.environ[name] = f"{own},{value[1:]}"
    yield
    for name, own in before.items():  # ours would mislead an mpirun that this process starts
        if own is None:
            del os.environ[name]
        else:
            os.environ[name] = own
