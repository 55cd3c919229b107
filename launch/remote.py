"""Reaching the hosts before and after a job, the way that mpirun will."""

import ipaddress
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from spmd.engine.release import exact_release
from spmd.launch import errands
from spmd.launch.errands import Look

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
        release, addresses = exact_release(), [each.address for each in self._own]
        found: dict[str, Look | str] = dict.fromkeys(hosts, Look(release, self._own, addresses))
        if not (others := [host for host in hosts if not self.is_local(host)]):
            return found
        # Nothing is accepted or read: that a connection opens is all that counts.
        with socket.create_server(("", 0), backlog=4096) as server:
            port = str(server.getsockname()[1])
            for host, done in self._run(others, ["look", port, *addresses]).items():
                found[host] = _judge(host, done, release)
        return found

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
    look = msgspec.json.decode(done.stdout.partition(errands.MARK)[2].splitlines()[0], type=Look)
    if look.release != release:
        return f"{host} has spmd {look.release}, not {release}; install the same"
    if not set(look.reached) - {each.address for each in look.interfaces}:
        return f"{host} cannot connect to this host; check its cable and our firewall"
    return look


def common_network(looks: Sequence[Look]) -> str | None:
    """The fastest one on which each host has an address of its own, wired if there is one."""
    merits = {}
    for network in {each.network for each in looks[0].interfaces}:
        own = [next((i for i in look.interfaces if i.network == network), None) for look in looks]
        ports = [each for each in own if each]
        subnet = ipaddress.ip_network(network)
        is_open = all(
            any(ipaddress.ip_address(a) in subnet for a in look.reached) for look in looks
        )
        # Every host with Docker has a bridge at the same address.
        if is_open and len({each.address for each in ports}) == len(looks):
            merits[network] = min((not each.is_wireless, each.speed) for each in ports), network
    return max(merits, key=merits.__getitem__, default=None)
