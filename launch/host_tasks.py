"""The tasks that the launcher runs on each host, through ssh or srun.

Usage: `python -m spmd.launch.host_tasks probe | connect ADDRESS PORT | kill_job JOB`
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from spmd.distributed.environment import JOB_VARIABLE
from spmd.release import exact_release

INFO_PREFIX = b"spmd-host="  # tells our line from whatever the login shell prints
DAEMONS = "prted", "orted", "hydra_pmi_proxy"
CONNECT_SECONDS = 2


class Interface(NamedTuple):
    name: str
    address: str
    network: str
    is_wireless: bool
    speed: int


class HostInfo(NamedTuple):
    release: str
    interfaces: list[Interface]


def interfaces() -> list[Interface]:
    stats = psutil.net_if_stats()
    return [
        Interface(
            name,
            each.address,
            str(ipaddress.ip_interface(f"{each.address}/{each.netmask or 32}").network),
            Path("/sys/class/net", name, "wireless").exists(),
            stats[name].speed,
        )
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not each.address.startswith("127.")
        if name in stats and stats[name].isup
    ]


def probe() -> None:
    """Prints this host's `HostInfo` as JSON."""
    found = HostInfo(exact_release(), interfaces())
    sys.stdout.buffer.write(b"\n%b%b\n" % (INFO_PREFIX, msgspec.json.encode(found)))


def connect(address: str, port: str) -> None:
    """Connects to the launcher, as MPI will have to. It fails if it cannot."""
    socket.create_connection((address, int(port)), CONNECT_SECONDS).close()


def kill_job(job: str) -> None:
    """Kills what is left of a job, such as a frozen rank, with the daemons that started it."""
    leftovers = []
    for process in psutil.process_iter(["environ"]):
        with suppress(psutil.Error):
            variables = process.info["environ"] or {}
            if variables.get(JOB_VARIABLE) == job and process.pid != os.getpid():
                leftovers += [process, *(p for p in process.parents()[:1] if p.name() in DAEMONS)]
    for process in leftovers:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    TASKS: dict[str, Callable[..., None]] = {
        task.__name__: task for task in (probe, connect, kill_job)
    }
    TASKS[sys.argv[1]](*sys.argv[2:])
