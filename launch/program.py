"""What the user wants each rank to run."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from spmd.config import RankSettings
from spmd.errors import UserError

COMMANDS = "infer", "serve", "plan", "doctor", "bench", "perplexity"
MPIRUN_ARGUMENT = re.compile(r":|(.*=)?--?\w*mca")  # mpirun takes these even after the program
SECRET = re.compile(r"--[\w-]*(key|token|secret|password)", re.IGNORECASE)


class Program(NamedTuple):
    argv: list[str]
    variables: dict[str, str]  # in place of flags whose values nobody should see
    is_spmd_command: bool
    timeout: float


def read_program(given: Sequence[str]) -> Program:
    if not given:
        raise UserError(f"name a command: {', '.join(COMMANDS)}, or a script")
    first, *rest = given
    if first.removeprefix("spmd.") in COMMANDS:
        argv = [sys.executable, "-m", f"spmd.{first.removeprefix('spmd.')}", *rest]
    elif first in ("python", "python3"):
        argv = [sys.executable, *rest]
    elif first.endswith(".py"):
        argv = [sys.executable, first, *rest]
    elif shutil.which(first):
        argv = list(given)
    else:
        raise UserError(f"{first} is not {', '.join(COMMANDS)}, a script or a program")
    is_spmd_command = argv[1:2] == ["-m"] and argv[2:3] in ([f"spmd.{name}"] for name in COMMANDS)
    argv = attach_values(argv) if is_spmd_command else argv
    if taken := next(filter(MPIRUN_ARGUMENT.fullmatch, argv), None):
        raise UserError(f"mpirun would take {taken!r:.40} for its own; put that text in a file")
    if not is_spmd_command:
        return Program(argv, {}, False, RankSettings.timeout)

    flags = dict(word.partition("=")[::2] for word in argv)
    variables = {"SPMD_API_KEY": flags["--api-key"]} if "--api-key" in flags else {}
    try:
        timeout = float(flags.get("--timeout") or os.environ.get("SPMD_TIMEOUT", ""))
    except ValueError:  # the command will say so, if there is one
        timeout = RankSettings.timeout
    return Program([w for w in argv if not w.startswith("--api-key=")], variables, True, timeout)


def attach_values(argv: list[str]) -> list[str]:
    """Joins flags to their values with `=`: those that we read, and text that may be a colon."""
    joined, rest = [], iter(argv)
    for word in rest:
        word = "--prompt" if word == "-p" else word
        is_wanted = word in ("--api-key", "--timeout", "--prompt", "--system", "--stop")
        joined.append(
            f"{word}={value}" if is_wanted and (value := next(rest, None)) is not None else word
        )
    return joined


def redacted(argv: Sequence[str]) -> str:
    """Returns the command line, quoted for a shell, with the values of secret flags masked."""
    safe = list(argv)
    for n, word in enumerate(argv):
        flag, equals, _ = word.partition("=")
        if SECRET.fullmatch(flag) and equals:
            safe[n] = f"{flag}=***"
        elif SECRET.fullmatch(flag) and flag != "--no-api-key":
            safe[n + 1 : n + 2] = ["***"] * len(argv[n + 1 : n + 2])
    return shlex.join(safe)
