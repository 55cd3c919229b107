"""Checking the hosts, starting the job on them, and starting it again after a loss."""

import math
import signal
import sys
import threading
from dataclasses import dataclass, field
from uuid import uuid4

from spmd.distributed.environment import JOB_VARIABLE
from spmd.errors import UserError
from spmd.launch import mpirun
from spmd.launch.attempt import attempt
from spmd.launch.host_tasks import HostInfo
from spmd.launch.hostfile import Slots, fill_slots
from spmd.launch.program import Program, redacted
from spmd.launch.remote import Remote

START_SECONDS = 15  # all ranks must start within this, plus twice the timeout


@dataclass
class Supervisor:
    slots: Slots
    ranks: int
    program: Program
    remote: Remote
    ssh: str | None
    interface: str | None
    _stop: threading.Event = field(default_factory=threading.Event)

    def dry_run(self) -> None:
        print(redacted(self._command(fill_slots(self.slots, self.ranks), self.interface)))

    def run(self, restarts: int) -> int:
        """Returns the exit status."""
        hosts, program = fill_slots(self.slots, self.ranks), self.program
        infos, network = self._connect(self.remote.probe(hosts), may_leave_out=False)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: self._stop.set())
        seconds = 2 * program.timeout + START_SECONDS if program.is_spmd_command else math.inf
        for restarts_left in range(restarts, -1, -1):
            hosts, job = fill_slots({h: self.slots[h] for h in infos}, self.ranks), uuid4().hex
            command = self._command(hosts, network)
            _say(redacted(command))
            status, lost_rank = attempt(command, self._variables(job), seconds, self._stop)
            if lost_rank and not restarts_left:
                _say(f"spmd: the job was cut short, with status {status}; see --restarts")
            if not (lost_rank and restarts_left):
                self.remote.kill_job(hosts if status else (), job)
                break
            found = self.remote.probe(self.slots)
            self.remote.kill_job([host for host in hosts if isinstance(found[host], HostInfo)], job)
            if self._stop.is_set():
                break
            infos, network = self._connect(found, may_leave_out=True)
            _say(
                f"spmd: restart {restarts - restarts_left + 1} of {restarts}, on {', '.join(infos)}"
            )
        return status

    def _connect(
        self, found: dict[str, HostInfo | str], may_leave_out: bool
    ) -> tuple[dict[str, HostInfo], str | None]:
        """Returns the hosts that can take part, and the network between them."""
        infos = _usable_hosts(found, may_leave_out)
        network, problems = self.remote.choose_network(infos, self.interface)
        return _usable_hosts({**infos, **problems}, may_leave_out), network

    def _variables(self, job: str) -> dict[str, str]:
        return mpirun.environment() | self.program.variables | {JOB_VARIABLE: job}

    def _command(self, hosts: Slots, network: str | None) -> list[str]:
        placement = mpirun.Placement(
            hosts, network, self.ssh, self.remote.is_local(next(iter(hosts)))
        )
        return mpirun.options(placement, self._variables(job="")) + self.program.argv


def _usable_hosts(found: dict[str, HostInfo | str], may_leave_out: bool) -> dict[str, HostInfo]:
    """Returns the hosts that have no problem. Unless `may_leave_out`, any problem is an error."""
    infos = {host: each for host, each in found.items() if isinstance(each, HostInfo)}
    problems = [each for each in found.values() if isinstance(each, str)]
    if problems and not (may_leave_out and infos):
        raise UserError(
            problems[0] + f" ({len(problems)} hosts are in trouble)" * (len(problems) > 1)
        )
    for each in problems:
        _say(f"spmd: leaving a host out: {each}")
    return infos


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
