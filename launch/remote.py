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
from spmd.launch import errands
from spmd.launch.errands import Interface, Look
from spmd.release import exact_release

SSH = "ssh -o BatchMode=yes -o ConnectTimeout=10"  # it must never stop to ask
SECONDS = 30
AT_ONCE = 32


class Remote:
    def __init__(self, ssh: str | None, is_allocated: bool) -> None:
        self._ssh, self._is_allocated = shlex.split(ssh or SSH), is_allocated
        self._own = errands.interfaces()

    def is_local(self, host: str) -> bool:
        name = socket.gethostname().lower()
        own = "localhost", "127.0.0.1", name, name.partition(".")[0]
        return host.lower() in (*own, *(each.address for each in self._own))

    def look(self, hosts: Collection[str]) -> dict[str, Look | str]:
        """What each host has, or what is wrong with it."""
        release = exact_release()
        found: dict[str, Look | str] = dict.fromkeys(hosts, Look(release, self._own))
        for host, done in self._run([h for h in hosts if not self.is_local(h)], ["look"]).items():
            found[host] = _judge(host, done, release)
        return found

    def choose_network(
        self, looks: Mapping[str, Look], wanted: str | None
    ) -> tuple[str | None, dict[str, str]]:
        """The best network on which the hosts can call us, and the trouble of those that cannot.

        It listens on one network at a time, and tries the next only if a host cannot call.
        """
        if not (others := [host for host in looks if not self.is_local(host)]):
            return wanted, {}
        shared = common_networks(list(looks.values()))
        # Hosts behind a router share no network, and MPI then finds the way itself.
        order = {network: n for n, network in enumerate(shared)}
        ports = sorted(self._own, key=lambda port: order.get(port.network, len(order)))
        if wanted and not (ports := [port for port in ports if _is_named(port, wanted)]):
            known = ", ".join(f"{port.name} ({port.network})" for port in self._own)
            raise UserError(f"--interface {wanted} is not on this host, which has {known}")
        network, failed = None, others
        for port in ports:
            if len(unable := self._cannot_call(looks, others, port.address)) < len(failed):
                network, failed = port.network if port.network in shared else None, unable
            if not failed:
                break
        fix = "check its cable and our firewall"
        return wanted or network, {h: f"{h} cannot connect to this host; {fix}" for h in failed}

    def _cannot_call(self, looks: Mapping[str, Look], hosts: list[str], address: str) -> list[str]:
        # A host that has the same address, as on Docker's bridge, would call itself.
        asked = [h for h in hosts if all(each.address != address for each in looks[h].interfaces)]
        if not asked:
            return hosts
        # Nothing is accepted or read: that a connection opens is all that counts.
        with socket.create_server((address, 0), backlog=4096) as server:
            done = self._run(asked, ["call", address, str(server.getsockname()[1])])
        return [host for host in hosts if host not in done or done[host].returncode]

    def sweep(self, hosts: Collection[str], job: str) -> None:
        errands.sweep(job)
        self._run([host for host in hosts if not self.is_local(host)], ["sweep", job])

    def _run(
        self, hosts: Sequence[str], words: list[str]
    ) -> dict[str, subprocess.CompletedProcess[bytes]]:
        errand = [sys.executable, "-P", "-m", "spmd.launch.errands", *words]
        if path := os.environ.get("PYTHONPATH"):
            errand = ["env", f"PYTHONPATH={path}", *errand]

        def run(host: str) -> subprocess.CompletedProcess[bytes]:
            command = [*self._ssh, host, shlex.join(errand)]
            if self._is_allocated:
                command = ["srun", "--overlap", "--mpi=none", "-N1", "-n1", "-w", host, *errand]
            try:
                return subprocess.run(
                    command, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS
                )
            except subprocess.TimeoutExpired:
                return subprocess.CompletedProcess(command, 255, b"", b"it took too long")

        with ThreadPoolExecutor(AT_ONCE) as pool:
            return dict(zip(hosts, pool.map(run, hosts), strict=True))


def _judge(host: str, done: subprocess.CompletedProcess[bytes], release: str) -> Look | str:
    said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
    if done.returncode == 127 or "No module named" in said or "Error while finding module" in said:
        return f"{host} has no spmd in {sys.executable}; install it at that path"
    if errands.MARK not in done.stdout:
        return f"{host} does not answer ({said}); try `ssh {host} true`"
    # Another release may describe itself differently, but its version comes first.
    found = msgspec.json.decode(done.stdout.partition(errands.MARK)[2].splitlines()[0])
    if found[0] != release:
        return f"{host} has spmd {found[0]}, not {release}; install the same"
    look: Look = msgspec.convert(found, Look)
    return look


def _is_named(port: Interface, wanted: str) -> bool:
    """`wanted` is a list of names and subnets, as mpirun takes it."""
    for word in wanted.split(","):
        with suppress(ValueError):
            if word == port.name or ipaddress.ip_address(port.address) in ipaddress.ip_network(
                word, strict=False
            ):
                return True
    return False


def common_networks(looks: Sequence[Look]) -> list[str]:
    """Those on which each host has an address of its own: wired ones first, then the fastest."""
    merits = {}
    for network in {each.network for each in looks[0].interfaces}:
        own = [next((i for i in look.interfaces if i.network == network), None) for look in looks]
        ports = [each for each in own if each]
        # Every host with Docker has a bridge at the same address.
        if len({each.address for each in ports}) == len(looks):
            merits[network] = min((not each.is_wireless, each.speed) for each in ports), network
    return sorted(merits, key=merits.__getitem__, reverse=True)
