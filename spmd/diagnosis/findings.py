"""What is wrong with a cluster, and how to fix it. The cheap checks run at every start."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from spmd.topology.cluster import Cluster
from spmd.topology.rank_info import RankInfo
from spmd.units import megabytes

SLOW_RANK = 0.65  # as a fraction of the fastest rank
SLOW_LINK = 0.4  # as a fraction of the fastest link


class Finding(NamedTuple):
    level: Literal["ok", "note", "warning", "error"]
    check: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.text}; {self.fix}" if self.fix else self.text


def cheap_findings(rank_infos: list[RankInfo], cluster: Cluster) -> list[Finding]:
    """Returns the findings that need no measurement. A start shows warnings and stops at errors."""
    checks = {
        "versions": (_versions, ", ".join(map(" ".join, rank_infos[0].versions.items()))),
        "cores": (_cores, f"{sum(info.threads for info in rank_infos)} threads, each with a core"),
        "vectors": (_vectors, f"{_names(info.kernels for info in rank_infos)} kernels"),
        "swap": (_swap, "none in use"),
    }
    return [
        finding
        for name, (check, fine) in checks.items()
        for finding in list(check(rank_infos, cluster)) or [Finding("ok", name, fine)]
    ]


def speed_findings(cluster: Cluster) -> Iterator[Finding]:
    speeds = np.array([rank.speeds[:2] for rank in cluster.ranks])
    is_fine = True
    for n, rank in enumerate(cluster.ranks):
        fraction, host = (speeds[n] / speeds.max(axis=0)).min(), cluster.hosts[rank.host].name
        if rank.speeds.stalled:
            text = (
                f"rank {n} on {host} loses {rank.speeds.stalled:.0%} of its time to other programs"
            )
            yield Finding("warning", "speed", text, "stop them, or give it cores of its own")
        elif fraction < SLOW_RANK:
            text = f"rank {n} on {host} has {fraction:.0%} of the fastest rank's speed"
            fix = "check its load, cooling and power mode; --plan auto gives it less to do"
            yield Finding("warning", "speed", text, fix)
        is_fine &= not rank.speeds.stalled and fraction >= SLOW_RANK
    read, rate = (_span(each / 1e9) for each in speeds.T)
    yield Finding(
        "ok" if is_fine else "note", "speed", f"a rank reads {read} GB/s and does {rate} GOP/s"
    )


def link_findings(cluster: Cluster) -> Iterator[Finding]:
    if len(cluster.hosts) == 1:
        return
    rates, names = cluster.links[:, :, 2] / 1e6, [host.name for host in cluster.hosts]
    others, best = ~np.eye(len(rates), dtype=bool), rates.max()
    is_slow = others & (np.minimum(rates, rates.T) < SLOW_LINK * best)
    culprits = np.flatnonzero(is_slow.sum(axis=1) >= max(len(rates) - 1, 2))
    slow = {f"{names[n]}'s links carry": np.minimum(rates, rates.T)[n].max() for n in culprits}
    is_slow[culprits], is_slow[:, culprits] = False, False
    for i, j in np.argwhere(np.triu(is_slow))[:8]:
        slow[f"the link from {names[i]} to {names[j]} carries"] = min(rates[i, j], rates[j, i])
    for subject, rate in slow.items():
        text = f"{subject} {rate:.1f} MB/s, where the best carries {best:.1f}"
        yield Finding("warning", "links", text, "check the cable, the port and `ethtool`'s speed")
    text = f"links carry {_span(rates[others])} MB/s, in {_span(cluster.links[others, 0] * 1e6)} us"
    if best < 25:
        yield Finding("warning", "links", text, "use Gigabit Ethernet or better")
    else:
        yield Finding("note" if slow else "ok", "links", text)


def _versions(rank_infos: list[RankInfo], _: Cluster) -> Iterator[Finding]:
    for name in rank_infos[0].versions:
        hosts = defaultdict(list)
        for info in rank_infos:
            hosts[info.versions[name]].append(info.host)
        if len(hosts) > 1:
            which = " and ".join(f"{version} on {_names(own)}" for version, own in hosts.items())
            level: Literal["error", "note"] = "error" if name == "spmd" else "note"
            yield Finding(level, "versions", f"{name} is {which}", "install the same on every host")


def _cores(rank_infos: list[RankInfo], cluster: Cluster) -> Iterator[Finding]:
    pinned, crowded = [], []
    for n, host in enumerate(cluster.hosts):
        own = [info for info, rank in zip(rank_infos, cluster.ranks, strict=True) if rank.host == n]
        if (threads := sum(info.threads for info in own)) > host.cores:
            crowded.append(f"{host.name} has {threads} threads on {host.cores} cores")
        allowed = min(own[0].machine_cores, own[0].cpu_quota)
        if host.cores < allowed and all(len(info.cores) == 1 for info in own):
            pinned.append(host.name)
    if pinned:
        text = f"each rank on {_names(pinned)} is pinned to one core, and other cores are unused"
        yield Finding(
            "warning", "cores", text, "drop taskset or --bind-to, or give srun --cpus-per-task"
        )
    if spread := [info for info in rank_infos if info.memory_nodes > 1 and info.threads > 1]:
        hosts = _names(info.host for info in spread)
        text = f"a rank on {hosts} spans {spread[0].memory_nodes} NUMA nodes"
        yield Finding("note", "cores", text, "a rank for each node reads its weights faster")
    if crowded:
        yield Finding("warning", "cores", _names(crowded), "start fewer ranks, or lower --threads")


def _vectors(rank_infos: list[RankInfo], _: Cluster) -> Iterator[Finding]:
    held_back = [info for info in rank_infos if info.kernels != info.best_kernels]
    if held_back:
        hosts = _names(info.host for info in held_back)
        text = f"{hosts} could run {held_back[0].best_kernels} kernels"
        yield Finding("warning", "vectors", text, "leave out --kernels")


def _swap(rank_infos: list[RankInfo], _: Cluster) -> Iterator[Finding]:
    for host, used in {info.host: info.swapped for info in rank_infos if info.swapped}.items():
        text = f"{host} has {megabytes(used)} in swap, and swapping would stall every rank"
        yield Finding("note", "swap", text, "close other programs, or run `swapoff -a`")


def _names(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:4]) + f" and {len(unique) - 4} more" * (len(unique) > 4)


def _span(values: np.ndarray) -> str:
    """Returns "least to most", or one number if they look the same."""
    ends = [f"{each:.3g}" if each < 1e3 else f"{each:.0f}" for each in (values.min(), values.max())]
    return " to ".join(dict.fromkeys(ends))
