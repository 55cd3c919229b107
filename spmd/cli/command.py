"""Parsing a command line so that help and mistakes are printed once, however many ranks run."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import cyclopts

from spmd.distributed.environment import launch_rank, launch_size

INTERRUPTED = "\nspmd: interrupted\n"


@dataclass
class Invocation:
    """What this process was asked to do, which `job` compares between the ranks."""

    command: str = "a script"
    settings: dict[str, object] = field(default_factory=dict)
    mistake: str | None = None


invocation = Invocation()


def command(name: str, help: str | None = None) -> cyclopts.App:
    return cyclopts.App(
        name=name,
        help=help,
        usage=f"Usage: {name} [OPTIONS]",
        default_parameter=cyclopts.Parameter(negative=()),
        version=_version,
    )


def execute(app: cyclopts.App) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would spin on our cores
    gc.set_threshold(50_000)  # imports make many objects, and no garbage
    logger = logging.getLogger("spmd")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    # The other ranks leave quietly and with success, or mpirun might kill rank 0 before it speaks.
    speaks = not launch_rank()
    try:
        function, arguments, _ = app.parse_args(exit_on_error=False, print_error=False)
    except cyclopts.CycloptsError as error:
        _refuse(f"{error} See --help.", speaks)
    if not _only_prints(app, function):
        arguments.apply_defaults()
        subcommand = app.parse_commands()[0]
        invocation.command = " ".join([app.name[0].removeprefix("python -m "), *subcommand])
        invocation.settings = dict(arguments.arguments)
    if speaks or not _only_prints(app, function):
        try:
            function(*arguments.args, **arguments.kwargs)
        except KeyboardInterrupt:
            sys.stderr.write(INTERRUPTED)
            sys.exit(130)


def _refuse(mistake: str, speaks: bool) -> NoReturn:
    if (launch_size() or 1) > 1:  # the mistake may be this rank's alone, and the others would wait
        from spmd.cli.job import job

        invocation.mistake = mistake
        with suppress(SystemExit), job():
            pass
        sys.exit(2)
    if speaks:
        print_error(mistake)
    sys.exit(2 if speaks else 0)


def print_error(message: str) -> None:
    sys.stderr.write(f"spmd: error: {message}\n")
    sys.stderr.flush()


def _only_prints(app: cyclopts.App, function: Callable[..., object]) -> bool:
    return getattr(function, "__name__", "") in (
        app.help_print.__name__,
        app.version_print.__name__,
    )


def _version() -> str:
    from importlib.metadata import version

    return version("spmd")
