"""Running a command on every rank, so that any failure ends all of them with one message."""

import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from spmd.cli.command import INTERRUPTED, invocation, print_error
from spmd.cli.display import print_ranks
from spmd.cli.streams import bypass_mpirun
from spmd.config import ModelSettings, RankSettings
from spmd.distributed.environment import FINISHED, STARTED, launch_rank, launch_size, tell_launcher
from spmd.distributed.mpi import MPI
from spmd.distributed.watchdog import Watchdog
from spmd.distributed.world import JobError, World, describe
from spmd.errors import UserError
from spmd.executor.agreement import check_agreement
from spmd.executor.runner import Runner
from spmd.planner.workload import Workload

GRACEFUL_EXIT_SECONDS = 5


@contextmanager
def job(timeout: float = RankSettings.timeout) -> Iterator[World]:
    """Yields the ranks' `World`, with a watchdog and signal handling, and reports any error."""
    world = World()
    _check_launcher(world)
    if world.is_root:
        bypass_mpirun()
    _exit_on_signals(world)
    watchdog = Watchdog(world, timeout)
    if world.is_root:
        tell_launcher(STARTED)

    def finish() -> None:
        world.barrier()
        watchdog.stop()
        if world.size > 1:  # MPI_Finalize would wait for a lost rank for ever
            signal.alarm(math.ceil(timeout) + GRACEFUL_EXIT_SECONDS)

    try:
        with world.together():
            if invocation.usage_error:
                raise UserError(invocation.usage_error)
        check_agreement(world, invocation.command, invocation.settings)
        yield world
        finish()
        if world.is_root:
            tell_launcher(FINISHED)
    except JobError as error:
        _print_traceback_if_debugging()
        if world.is_root and not isinstance(error.__cause__, BrokenPipeError):
            print_error(str(error))
        finish()  # mpirun kills all ranks once one has failed
        sys.exit(1)
    except BrokenPipeError:  # whoever read our output has seen enough
        world.abort()
    except Exception as error:
        _print_traceback_if_debugging()
        is_own = world.size > 1 and not isinstance(error, MPI.Exception)
        print_error(f"{world.label}: {describe(error)}" if is_own else describe(error))
        world.shutdown.run_hooks("it has failed")
        world.abort()


def lead(
    world: World,
    settings: ModelSettings,
    work: Callable[[Runner], None],
    workload: Workload = Workload(),
    replicas: int | None = 1,
    stops_on_signal: bool = False,
) -> None:
    """Loads the model on every rank. Each replica's leader calls `work`, and the rest follow.

    With `stops_on_signal`, the caller must add a shutdown hook that makes `work` return.
    """
    runner = Runner(world, settings, workload, replicas)
    world.shutdown.is_orderly = stops_on_signal
    if world.is_root:
        print_ranks(runner)
    if world.rank in runner.leaders:
        with runner.leading():
            work(runner)
    else:
        runner.follow()


def _check_launcher(world: World) -> None:
    """Exits if another MPI's launcher started us, as each process would then run alone."""
    if world.size == 1 and (started := launch_size() or 1) > 1:
        if launch_rank():
            sys.exit(0)
        beside = Path(sys.executable).with_name("mpirun")
        if "SLURM_STEP_NUM_TASKS" in os.environ:
            cause = "srun gave them no PMI; use srun --mpi=pmix, or spmd-launch"
        else:
            own = beside if beside.exists() else "its own mpirun"
            cause = f"they are from different MPIs; use {own}, or spmd-launch"
        print_error(f"{started} ranks were started, but {MPI.get_vendor()[0]} sees one: {cause}")
        sys.exit(1)


def _exit_on_signals(world: World) -> None:
    """Handles signals in a thread, as Python's handlers wait for a step or an MPI call to end."""
    wakeups, signals = socket.socketpair()
    signals.setblocking(False)
    signal.set_wakeup_fd(signals.detach())
    # mpirun passes Ctrl-C on as SIGTERM, and Slurm's warnings are usually SIGUSR1.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)

    def watch() -> None:
        number = wakeups.recv(1)[0]
        world.shutdown.run_hooks("it was told to")
        time.sleep(GRACEFUL_EXIT_SECONDS * world.shutdown.is_orderly)
        if not world.is_root:
            time.sleep(0.2)  # mpirun kills the rest as soon as one rank is gone
        elif not world.is_aborting():
            os.write(sys.stderr.fileno(), INTERRUPTED.encode())
        os._exit(128 + number)

    threading.Thread(target=watch, daemon=True).start()


def _print_traceback_if_debugging() -> None:
    if os.environ.get("SPMD_DEBUG"):
        traceback.print_exc()
