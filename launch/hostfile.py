"""The hosts of a job: from an Open MPI or MPICH hostfile, or from a Slurm allocation."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

from spmd.errors import UserError, reading

MAX_BYTES, MAX_SLOTS = 1 << 20, 1024
NAME = re.compile(r"(\w[\w.-]*@)?(\w[\w.-]*)", re.ASCII)
SLOTS, IGNORED = ("slots", "slot", "count", "cpu"), ("max_slots", "max-slots", "ifhn")

type Slots = dict[str, int]  # by host, in order


def read_hostfile(path: Path) -> Slots:
    with reading(path, "UTF-8 hostfile"), path.open(encoding="utf-8-sig") as file:
        text: str = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES} bytes, so it is no hostfile")
    hosts = Counter[str]()
    for number, line in enumerate(text.splitlines(), start=1):
        if entry := line.partition("#")[0].strip():
            try:
                hosts.update(_entry(entry))
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
    if not hosts.total():
        raise UserError(f"{path} names no host with a slot")
    return dict(+hosts)


def _entry(text: str) -> Slots:
    host, *options = re.split(r"[\s:]+", re.sub(r"\s*=\s*", "=", text))
    if not (name := NAME.fullmatch(host)):
        raise ValueError(f"{host!r:.60} is not a host name or an IPv4 address")
    slots = "1"
    for option in options:
        key, equals, value = option.lower().rpartition("=")
        if key in SLOTS or (not equals and value.isdecimal()):
            slots = value
        elif key not in IGNORED:
            raise ValueError(f"{option!r:.60} is not slots=N; give one host a line")
    if not (slots.isdecimal() and int(slots[:9]) <= MAX_SLOTS):
        raise ValueError(f"slots must be a number up to {MAX_SLOTS}")
    return {(name[1] or "") + name[2].lower(): int(slots)}


def allocated_hosts() -> Slots | None:
    if not (nodes := os.environ.get("SLURM_JOB_NODELIST")):
        return None
    names = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
    return dict(zip(names, tasks + [1] * len(names), strict=False))


def fill_slots(slots: Slots, ranks: int) -> Slots:
    """Returns each host's number of ranks, round-robin, as a host's ranks share its cores."""
    places = sorted((slot, n) for n, count in enumerate(slots.values()) for slot in range(count))
    taken = Counter(n for _, n in places[:ranks])
    return {host: taken[n] for n, host in enumerate(slots) if taken[n]}
