"""The ranks of a job: how they talk between steps, and how they fail together."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from spmd.distributed.environment import mpi_defaults, under_open_mpi
from spmd.distributed.messages import all_gather, barrier, broadcast
from spmd.distributed.mpi import MPI, split, split_by_host
from spmd.distributed.progress import Progress
from spmd.distributed.shutdown import Shutdown
from spmd.errors import UserError
from spmd.kernels.errors import BackendError

if TYPE_CHECKING:
    from typing_extensions import TypeForm

ABORTING = 1  # the tag of a failing rank's last message to rank 0
HANDSHAKE = 2  # the tag of every rank's first message to every other


class JobError(UserError):
    """Raised on every rank at once, with the same message."""


class World:
    def __init__(self) -> None:
        if not MPI.Is_initialized():
            with mpi_defaults():
                MPI.Init_thread(MPI.THREAD_MULTIPLE)
        self.comm = MPI.COMM_WORLD
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)  # as exceptions
        self.rank, self.size = self.comm.rank, self.comm.size
        self.host = socket.gethostname()
        self.is_root, self.shutdown = self.rank == 0, Shutdown()
        self.progress = Progress(self.size)

    @cached_property
    def neighbours(self) -> MPI.Comm:
        """The ranks on this host. All ranks must first use it together."""
        return split_by_host(self.comm)

    def share[T](self, value: object, kind: "TypeForm[T]") -> T:
        return broadcast(self.comm, value, kind)

    def collect[T](self, value: T, kind: "TypeForm[T]") -> list[T]:
        return all_gather(self.comm, value, kind)

    def barrier(self) -> None:
        barrier(self.comm)

    def any(self, value: bool) -> bool:
        return any(self.collect(value, bool))

    def fatal_copy(self, colour: int = 0, key: int = 0) -> MPI.Intracomm:
        """Splits off a communicator whose errors abort, since a compiled step cannot raise."""
        comm = split(self.comm, colour, key)
        comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        return comm

    @contextmanager
    def together(self) -> Iterator[None]:
        """All ranks enter this. If the block fails on any of them, all raise the same JobError."""
        problem = cause = None
        try:
            yield
        except Exception as error:
            problem, cause = printable(describe(error)), error
        reports = self.collect((self.label, problem), tuple[str, str | None])
        if failed := [(label, problem) for label, problem in reports if problem]:
            label, problem = failed[0]
            # The user is at rank 0, so only another rank's error says where it happened.
            raise JobError(problem if reports[0][1] else f"{label}: {problem}") from cause

    @property
    def label(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def abort(self) -> NoReturn:
        """Ends the job from one rank, which has told the user why."""
        if not self.is_root:
            self.comm.Send(b"", dest=0, tag=ABORTING)
        if self.size > 1 and not under_open_mpi():
            self.comm.Abort(1)
        os._exit(1)  # Open MPI ends the other ranks for this too, and says less about it

    def is_aborting(self) -> bool:
        """Returns, on rank 0, whether another rank has called `abort`."""
        return not MPI.Is_finalized() and any(self.comm.Iprobe(tag=ABORTING) for _ in range(100))


def printable(text: str) -> str:
    """Escapes the bytes of a file name or a flag that are not UTF-8, so that it can be sent."""
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    """Returns the one-line message that the user sees for an error."""
    if isinstance(error, UserError | BackendError):
        return str(error)
    if isinstance(error, MPI.Exception):
        return f"lost touch with another rank ({error})"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"{type(error).__name__}: {error} (set SPMD_DEBUG=1 for a traceback)"
