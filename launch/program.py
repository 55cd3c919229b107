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
MPIRUNS = re.compile(r":|(.*=)?--?\w*mca")  # even after the program's name
SECRET = re.compile(r"--[\w-]*(key|token|secret|password)", re.IGNORECASE)


class Program(NamedTuple):
    words: list[str]
    variables: dict[str, str]  # in place of flags whose values nobody should see
    is_ours: bool
    timeout: float


def read_program(given: Sequence[str]) -> Program:
    if not given:
        raise UserError(f"name a command: {', '.join(COMMANDS)}, or a script")
    first, *rest = given
    if first.removeprefix("spmd.") in COMMANDS:
        words = [sys.executable, "-m", f"spmd.{first.removeprefix('spmd.')}", *rest]
    elif first in ("python", "python3"):
        words = [sys.executable, *rest]
    elif first.endswith(".py"):
        words = [sys.executable, first, *rest]
    elif shutil.which(first):
        words = list(given)
    else:
        raise UserError(f"{first} is not {', '.join(COMMANDS)}, a script or a program")
    is_ours = words[1:2] == ["-m"] and words[2:3] in ([f"spmd.{name}"] for name in COMMANDS)
    words = _attach_values(words) if is_ours else words
    if taken := next(filter(MPIRUNS.fullmatch, words), None):
        raise UserError(f"mpirun would take {taken!r:.40} for its own; put that text in a file")
    if not is_ours:
        return Program(words, {}, False, RankSettings.timeout)

    flags = dict(word.partition("=")[::2] for word in words)
    variables = {"SPMD_API_KEY": flags["--api-key"]} if "--api-key" in flags else {}
    try:
        timeout = float(flags.get("--timeout") or os.environ.get("SPMD_TIMEOUT", ""))
    except ValueError:  # the command will say so, if there is one
        timeout = RankSettings.timeout
    return Program([w for w in words if not w.startswith("--api-key=")], variables, True, timeout)


def _attach_values(words: list[str]) -> list[str]:
    """Those that we must find, and free text, which may be a lone colon."""
    joined, rest = [], iter(words)
    for word in rest:
        is_wanted = word in ("--api-key", "--timeout", "--prompt", "--system", "--stop")
        joined.append(
            f"{word}={value}" if is_wanted and (value := next(rest, None)) is not None else word
        )
    return joined


def shown(words: Sequence[str]) -> str:
    """As a shell would take it, less any keys."""
    safe = list(words)
    for n, word in enumerate(words):
        flag, equals, _ = word.partition("=")
        if SECRET.fullmatch(flag) and equals:
            safe[n] = f"{flag}=***"
        elif SECRET.fullmatch(flag) and flag != "--no-api-key":
            safe[n + 1 : n + 2] = ["***"] * len(words[n + 1 : n + 2])
    return shlex.join(safe)
