"""Reaching the hosts before and after a job, the way that mpirun will."""

import ipaddress
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from spmd.errors import UserError
from spmd.launch import host_tasks
from spmd.launch.host_tasks import HostInfo, Interface
from spmd.release import exact_release

SSH = "ssh -o BatchMode=yes -o ConnectTimeout=10"  # it must never prompt
TASK_SECONDS = 30
MAX_CONCURRENT_HOSTS = 32


class Remote:
    def __init__(self, ssh: str | None, is_allocated: bool) -> None:
        self._ssh, self._is_allocated = shlex.split(ssh or SSH), is_allocated
        self._own = host_tasks.interfaces()

    def is_local(self, host: str) -> bool:
        name = socket.gethostname().lower()
        own = "localhost", "127.0.0.1", name, name.partition(".")[0]
        return host.lower() in (*own, *(each.address for each in self._own))

    def probe(self, hosts: Collection[str]) -> dict[str, HostInfo | str]:
        """Returns each host's information, or a message that says what is wrong with it."""
        release = exact_release()
        found: dict[str, HostInfo | str] = dict.fromkeys(hosts, HostInfo(release, self._own))
        for host, done in self._run([h for h in hosts if not self.is_local(h)], ["probe"]).items():
            found[host] = _parse_probe(host, done, release)
        return found

    def choose_network(
        self, infos: Mapping[str, HostInfo], wanted: str | None
    ) -> tuple[str | None, dict[str, str]]:
        """Returns the best network on which the hosts reach us, and a message for each that cannot.

        It listens on one network at a time, and tries the next only if a host cannot connect.
        """
        if not (others := [host for host in infos if not self.is_local(host)]):
            return wanted, {}
        shared = common_networks(list(infos.values()))
        # Hosts behind a router share no network, and MPI then finds the way itself.
        preference = {network: n for n, network in enumerate(shared)}
        interfaces = [each for each in self._own if not wanted or _is_named(each, wanted)]
        interfaces.sort(key=lambda each: preference.get(each.network, len(preference)))
        if wanted and not interfaces:
            known = ", ".join(f"{interface.name} ({interface.network})" for interface in self._own)
            raise UserError(f"--interface {wanted} is not on this host, which has {known}")
        network, failed = None, others
        for interface in interfaces:
            unable = self._unable_to_connect(infos, others, interface.address)
            if len(unable) < len(failed):
                network = interface.network if interface.network in shared else None
                failed = unable
            if not failed:
                break
        fix = "check its cable and our firewall"
        return wanted or network, {h: f"{h} cannot connect to this host; {fix}" for h in failed}

    def _unable_to_connect(
        self, infos: Mapping[str, HostInfo], hosts: list[str], address: str
    ) -> list[str]:
        # A host that has the same address, as on Docker's bridge, would connect to itself.
        tested = [h for h in hosts if all(each.address != address for each in infos[h].interfaces)]
        if not tested:
            return hosts
        # Nothing is accepted or read: that a connection opens is all that counts.
        with socket.create_server((address, 0), backlog=4096) as server:
            done = self._run(tested, ["connect", address, str(server.getsockname()[1])])
        return [host for host in hosts if host not in done or done[host].returncode]

    def kill_job(self, hosts: Collection[str], job: str) -> None:
        host_tasks.kill_job(job)
        self._run([host for host in hosts if not self.is_local(host)], ["kill_job", job])

    def _run(
        self, hosts: Sequence[str], arguments: list[str]
    ) -> dict[str, subprocess.CompletedProcess[bytes]]:
        task = [sys.executable, "-P", "-m", "spmd.launch.host_tasks", *arguments]
        if path := os.environ.get("PYTHONPATH"):
            task = ["env", f"PYTHONPATH={path}", *task]

        def run(host: str) -> subprocess.CompletedProcess[bytes]:
            command = [*self._ssh, host, shlex.join(task)]
            if self._is_allocated:
                command = ["srun", "--overlap", "--mpi=none", "-N1", "-n1", "-w", host, *task]
            try:
                return subprocess.run(
                    command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TASK_SECONDS
                )
            except subprocess.TimeoutExpired:
                return subprocess.CompletedProcess(command, 255, b"", b"it took too long")

        with ThreadPoolExecutor(MAX_CONCURRENT_HOSTS) as pool:
            return dict(zip(hosts, pool.map(run, hosts), strict=True))


def _parse_probe(
    host: str, done: subprocess.CompletedProcess[bytes], release: str
) -> HostInfo | str:
    """Returns the host's information, or a message if its probe failed or its release differs."""
    last_error = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
    lacks_module = "No module named" in last_error or "Error while finding module" in last_error
    if done.returncode == 127 or lacks_module:
        return f"{host} has no spmd in {sys.executable}, or an old one; install this release there"
    if host_tasks.INFO_PREFIX not in done.stdout:
        return f"{host} does not answer ({last_error}); try `ssh {host} true`"
    # Another release may describe itself differently, but its version comes first.
    found = msgspec.json.decode(done.stdout.partition(host_tasks.INFO_PREFIX)[2].splitlines()[0])
    if found[0] != release:
        return f"{host} has spmd {found[0]}, not {release}; install the same"
    info: HostInfo = msgspec.convert(found, HostInfo)
    return info


def _is_named(interface: Interface, wanted: str) -> bool:
    """Returns whether `wanted`, a list of names and subnets as for mpirun, has the interface."""
    for word in wanted.split(","):
        with suppress(ValueError):
            if word == interface.name:
                return True
            if ipaddress.ip_address(interface.address) in ipaddress.ip_network(word, strict=False):
                return True
    return False


def common_networks(infos: Sequence[HostInfo]) -> list[str]:
    """Returns the networks on which every host has its own address: wired first, then fastest."""
    scores = {}
    for network in {each.network for each in infos[0].interfaces}:
        own = [next((i for i in info.interfaces if i.network == network), None) for info in infos]
        interfaces = [each for each in own if each]
        # Every host with Docker has a bridge at the same address.
        if len({each.address for each in interfaces}) == len(infos):
            slowest = min((not each.is_wireless, each.speed) for each in interfaces)
            scores[network] = slowest, network
    return sorted(scores, key=scores.__getitem__, reverse=True)
