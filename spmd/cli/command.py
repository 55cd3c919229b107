"""Parses a command line so that help and errors are printed once, however many ranks run."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import BoundArguments, signature
from typing import NoReturn

import cyclopts

from spmd.distributed.environment import launch_rank, launch_size
from spmd.errors import UserError

INTERRUPTED = "\nspmd: interrupted\n"


@dataclass
class Invocation:
    """This process's parsed command line, which `job` compares between the ranks."""

    command: str = "a script"
    settings: dict[str, object] = field(default_factory=dict)
    usage_error: str | None = None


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
    # The other ranks exit silently with status 0, or mpirun might kill rank 0 before it prints.
    is_root = not launch_rank()
    try:
        function, arguments = _parse(app, sys.argv[1:])
    except cyclopts.CycloptsError as error:
        _exit_with_usage_error(f"{error} See --help.", is_root)
    if not _is_help_or_version(app, function):
        arguments.apply_defaults()
        subcommand = app.parse_commands()[0]
        invocation.command = " ".join([app.name[0].removeprefix("python -m "), *subcommand])
        invocation.settings = dict(arguments.arguments)
    if is_root or not _is_help_or_version(app, function):
        try:
            function(*arguments.args, **arguments.kwargs)
        except KeyboardInterrupt:
            sys.stderr.write(INTERRUPTED)
            sys.exit(130)


def execute_alone(app: cyclopts.App) -> None:
    """Executes a command that starts no job. Under mpirun, only the first rank does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not launch_rank():
            execute(app)
    except (UserError, OSError) as error:
        print_error(str(error))
        sys.exit(1)


def _parse(app: cyclopts.App, tokens: list[str]) -> tuple[Callable[..., object], BoundArguments]:
    parse = partial(app.parse_args, exit_on_error=False, print_error=False)
    try:
        return parse(tokens)[:2]
    except cyclopts.CycloptsError:
        return parse(_with_model_flag(app, tokens))[:2]


def _with_model_flag(app: cyclopts.App, tokens: list[str]) -> list[str]:
    """Takes a word that belongs to no flag for the model, if there is just one."""
    function = None
    with suppress(cyclopts.CycloptsError):
        function, _, unused, _ = app.parse_known_args(tokens)
    if not function or "model" not in signature(function).parameters or len(unused) != 1:
        return tokens
    (word,) = unused
    if word.startswith("-") or tokens.count(word) > 1 or {"--model", "-m"} & {*tokens}:
        return tokens
    return [f"--model={word}" if each == word else each for each in tokens]


def _exit_with_usage_error(usage_error: str, is_root: bool) -> NoReturn:
    if (launch_size() or 1) > 1:  # only this rank may have the error, so the others must be told
        from spmd.cli.job import job

        invocation.usage_error = usage_error
        with suppress(SystemExit), job():
            pass
        sys.exit(2)
    if is_root:
        print_error(usage_error)
    sys.exit(2 if is_root else 0)


def print_error(message: str) -> None:
    sys.stderr.write(f"spmd: error: {message}\n")
    sys.stderr.flush()


def _is_help_or_version(app: cyclopts.App, function: Callable[..., object]) -> bool:
    return getattr(function, "__name__", "") in (
        app.help_print.__name__,
        app.version_print.__name__,
    )


def _version() -> str:
    from importlib.metadata import version

    return version("spmd")
