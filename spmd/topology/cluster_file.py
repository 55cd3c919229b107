"""Builds a cluster from a description in a TOML file or in flags, without measuring it."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from spmd.errors import reading
from spmd.record import Record
from spmd.topology.cluster import Cluster, Gpu, Host, Rank, Speeds, through_a_switch
from spmd.topology.links import LATENCY_US, Link
from spmd.units import parse_link, parse_memory

MAX_RANKS = 1024
Rate = Annotated[float, Meta(ge=1e-3, le=1e9)]


class Machines(Record, frozen=True):
    """A number of identical hosts, with one rank on each."""

    name: str = "host"
    count: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    memory: str | None = None  # that spmd may use; unlimited by default
    gpu_memory: str | None = None  # of a card that holds the shard
    read_gb_s: Rate = Speeds().read_bytes_per_s / 1e9
    int8_gop_s: Rate = Speeds().int8_ops_per_s / 1e9
    link: str = "1gbit"
    latency_us: Rate = LATENCY_US
    message_us: Rate | None = None  # of a host's processor, to send one and to receive one


class ClusterFile(Record, frozen=True):
    hosts: Annotated[list[Machines], Meta(min_length=1)]


def read_cluster(path: Path) -> Cluster:
    with reading(path, "cluster file", msgspec.DecodeError):
        text = path.read_text(encoding="utf-8-sig")
        return build_cluster(msgspec.toml.decode(text, type=ClusterFile).hosts)


def build_cluster(kinds: list[Machines]) -> Cluster:
    if sum(kind.count for kind in kinds) > MAX_RANKS:
        raise ValueError(f"it has more than {MAX_RANKS} hosts")
    hosts, ranks, ports = list[Host](), [], []
    for kind in kinds:
        memory = math.inf if kind.memory is None else parse_memory(kind.memory)
        speeds = Speeds(kind.read_gb_s * 1e9, kind.int8_gop_s * 1e9, kind.int8_gop_s * 0.4e9)
        ports += [Link.rated(parse_link(kind.link), kind.latency_us, kind.message_us)] * kind.count
        gpu = Gpu("GPU", parse_memory(kind.gpu_memory), False) if kind.gpu_memory else None
        for n in range(kind.count):
            ranks.append(Rank(len(hosts), 1, speeds, gpu, kind.name if gpu else ""))
            hosts.append(Host(f"{kind.name}{n}" if kind.count > 1 else kind.name, memory, 1))
    return Cluster(hosts, ranks, through_a_switch(ports))
