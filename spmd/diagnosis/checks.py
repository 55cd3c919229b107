"""The doctor's slower checks. All ranks call these together."""

import socket
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

from spmd.config import RankSettings
from spmd.diagnosis.findings import Finding, cheap_findings, link_findings, speed_findings
from spmd.distributed.world import World, describe, printable
from spmd.errors import UserError
from spmd.io.model_file import Manifest, verify
from spmd.topology.discovery import Topology
from spmd.topology.opencl_survey import install_advice, survey
from spmd.units import megabytes

BULK_BYTES = 500_000  # measuring a link sends at least this much


def examine(world: World, settings: RankSettings, model: Path | None) -> list[Finding]:
    topology = Topology(world, settings)
    cluster, findings = topology.cluster, cheap_findings(topology.rank_infos, topology.cluster)
    if any(finding.level == "error" for finding in findings):
        return findings  # ranks with different code might not understand each other
    least = min(cluster.hosts, key=lambda host: host.memory)
    findings.append(
        Finding("ok", "memory", f"the least free is {megabytes(least.memory)}, on {least.name}")
    )
    if model:
        findings += _model_findings(world, model)
    before = _bytes_sent()
    topology.measure(None, afresh=True)
    cluster, sent = topology.cluster, _bytes_sent() - before
    own = []
    if world.neighbours.rank == 0:
        own = [*_transport(world.host, len(cluster.hosts), sent), *_opencl_devices(world.host)]
    if remark := topology.device.remark:
        own.append(Finding("ok", "opencl", f"{world.label} {remark}"))
    by_host = [finding for each in world.collect(own, list[Finding]) for finding in each]
    by_host.sort(key=lambda finding: finding.check, reverse=True)
    return [*findings, *speed_findings(cluster), *link_findings(cluster), *by_host]


def _bytes_sent() -> Counter[str]:
    return Counter({name: nic.bytes_sent for name, nic in psutil.net_io_counters(True).items()})


def _model_findings(world: World, path: Path) -> list[Finding]:
    manifest = finding = None
    try:
        manifest = Manifest.read(path) if world.is_root else None
    except (UserError, OSError) as error:
        finding = Finding(
            "error", "model", f"on {world.host}, {describe(error)}", "rank 0 needs it"
        )
    manifest = world.share(manifest, Manifest | None)
    if manifest and not manifest.is_here():
        text = f"{world.host} has {'another' if path.exists() else 'no'} {path}"
        finding = Finding("note", "model", text, "it will be sent its shard")
    elif manifest and world.neighbours.rank == 0:
        try:
            verify(manifest.path)
        except (UserError, OSError) as error:
            fix = "other hosts can also do without the file"
            finding = Finding("error", "model", f"on {world.host}, {describe(error)}", fix)
    finding = finding and finding._replace(text=printable(finding.text))
    findings = [each for each in dict.fromkeys(world.collect(finding, Finding | None)) if each]
    return findings or [Finding("ok", "model", f"{path} is intact, and the same on every host")]


def _transport(host: str, hosts: int, sent: dict[str, int]) -> Iterator[Finding]:
    """Reports on the interfaces that carried the traffic while the links were measured."""
    if hosts == 1:
        yield Finding("ok", "transport", f"ranks on {host} share memory")
        return
    stats, addresses = psutil.net_if_stats(), psutil.net_if_addrs()
    wired = {
        name: stats[name].speed
        for name, own in addresses.items()
        if any(each.family == socket.AF_INET for each in own)
        and Path("/sys/class/net", name, "device").exists()
        and stats[name].isup
        and not _is_wireless(name)
    }
    used = [name for name, size in sent.items() if size > BULK_BYTES / 4 and name != "lo"]
    if not used:
        yield Finding("ok", "transport", f"{host} bypasses the kernel's network, as RDMA does")
    for name in used:
        rated = f" ({stats[name].speed} Mbit/s)" if stats[name].speed > 0 else ""
        text = f"{host} sends by TCP over {name}{rated}"
        best = max(wired, key=wired.__getitem__, default=name)
        choose = f"give mpirun --mca btl_tcp_if_include {best}"
        if _is_wireless(name):
            fix = choose if wired else "use a cable"
            yield Finding("warning", "transport", f"{text}, which is Wi-Fi", fix)
        elif wired.get(best, 0) > stats[name].speed > 0:
            yield Finding("warning", "transport", f"{text}, though {best} is faster", choose)
        else:
            yield Finding("ok", "transport", text)


def _is_wireless(interface: str) -> bool:
    return Path("/sys/class/net", interface, "wireless").exists()


def _opencl_devices(host: str) -> Iterator[Finding]:
    try:
        devices = survey(afresh=True)
    except UserError as error:
        yield Finding("warning", "opencl", f"on {host}, {error}", "reinstall the driver")
        return
    for n, each in enumerate(devices):
        yield Finding(
            "ok", "opencl", f"{host} has opencl:{n}, {each.name} ({megabytes(each.memory)})"
        )
    if not any(each.is_gpu for each in devices):
        yield Finding("note", "opencl", f"{host} has no GPU that OpenCL can use", install_advice())
