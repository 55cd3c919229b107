"""Emulated hosts of one core each, more of them than this machine has cores. It needs root."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from commands import output
from network import TESTNET, TOOLS, network

from spmd.io.cache_folder import cache_folder

FACTOR_PER_HOST = 2.5  # so that a host seldom has to wait for the core
HOST_CORE, LINK_CORE = 0, 1


class Hosts(NamedTuple):
    count: int
    factor: int
    message_us: int
    cache: Path  # what is measured on one kind of host must not serve another

    def run(self, command: str, *arguments: object) -> Any:
        """Returns the JSON of an spmd command or a script. Its times need no scaling."""
        hosts = ",".join(f"host{n}" for n in range(self.count))
        start = "mpirun", "-np", self.count, "--host", hosts, "-x", f"SPMD_CACHE={self.cache}"
        slowly = TOOLS / "slow-motion", self.factor, self.message_us
        program = sys.executable, *(() if command.endswith(".py") else ("-m",)), command
        return json.loads(output(TESTNET, *start, *slowly, *program, *arguments, "--json"))


@contextmanager
def slow_motion(count: int, mbit: float = 1000, message_us: int = 0) -> Iterator[Hosts]:
    """`message_us` is a host's processor time for each message, beyond this machine's own."""
    factor = math.ceil(FACTOR_PER_HOST * count) if count > 1 else 1
    rate = f"{mbit / factor:.3f}mbit"
    cache = cache_folder("slow-motion") / f"{count}-hosts-{mbit:g}-mbit-{message_us}-us"
    if not cache.exists():
        cache.mkdir(parents=True)
        (cache / "kernels").symlink_to(cache_folder("kernels"))
    with network(count, rate), _kept_awake(HOST_CORE), _kept_awake(LINK_CORE):
        output(TOOLS / "offload-testnet", rate, LINK_CORE)
        yield Hosts(count, factor, message_us, cache)


@contextmanager
def _kept_awake(core: int) -> Iterator[None]:
    """An idle core is slow to wake, and then reads memory more slowly for a while."""
    spin = "chrt", "--idle", "0", "sh", "-c", "while :; do :; done"
    with subprocess.Popen(["taskset", "-c", str(core), *spin]) as spinning:
        try:
            yield
        finally:
            spinning.kill()
