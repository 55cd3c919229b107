"""Hosts on one machine, for the benchmarks that need a network. They need root."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from commands import output

TOOLS = Path(__file__).parents[1] / "tests" / "tools"
TESTNET = TOOLS / "testnet"


@contextmanager
def network(hosts: int, rate: str = "", delay_ms: float = 0) -> Iterator[None]:
    output(TESTNET, "up", hosts, *filter(None, [rate]))
    try:
        if delay_ms:
            output(TOOLS / "delay-testnet", delay_ms)
        yield
    finally:
        output(TESTNET, "down")


def on_hosts(hosts: int, command: str, *arguments: object) -> Any:
    """The JSON of an spmd command or a script, with one rank on each host."""
    module = () if command.endswith(".py") else ("-m",)
    start = "mpirun", "-np", hosts, "--host", ",".join(f"host{n}" for n in range(hosts))
    return json.loads(
        output(TESTNET, *start, sys.executable, *module, command, *arguments, "--json")
    )
