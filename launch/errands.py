"""What the launcher has each host do: `python -m spmd.launch.errands look|call|sweep ...`."""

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

MARK = b"spmd-look="  # a login may print things of its own
DAEMONS = "prted", "orted", "hydra_pmi_proxy"
CONNECT_SECONDS = 2


class Interface(NamedTuple):
    name: str
    address: str
    network: str
    is_wireless: bool
    speed: int


class Look(NamedTuple):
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


def look() -> None:
    found = Look(exact_release(), interfaces())
    sys.stdout.buffer.write(b"\n%b%b\n" % (MARK, msgspec.json.encode(found)))


def call(address: str, port: str) -> None:
    """Connects to the launcher, as MPI will have to. It fails if it cannot."""
    socket.create_connection((address, int(port)), CONNECT_SECONDS).close()


def sweep(job: str) -> None:
    """Kills what is left of a job, such as a frozen rank, with the daemons that started it."""
    doomed = []
    for process in psutil.process_iter(["environ"]):
        with suppress(psutil.Error):
            if (process.info["environ"] or {}).get(
                JOB_VARIABLE
            ) == job and process.pid != os.getpid():
                doomed += [process, *(p for p in process.parents()[:1] if p.name() in DAEMONS)]
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    ERRANDS: dict[str, Callable[..., None]] = {"look": look, "call": call, "sweep": sweep}
    ERRANDS[sys.argv[1]](*sys.argv[2:])
