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
from spmd.launch.errands import Look
from spmd.launch.hostfile import Slots, fill_slots
from spmd.launch.program import Program, shown
from spmd.launch.remote import Remote

START_SECONDS = 15  # beyond twice the timeout, for every rank to have joined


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
        print(shown(self._command(fill_slots(self.slots, self.ranks), self.interface)))

    def run(self, restarts: int) -> int:
        """Returns the exit status."""
        hosts, program = fill_slots(self.slots, self.ranks), self.program
        looks, network = self._connect(self.remote.look(hosts), may_leave_out=False)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: self._stop.set())
        seconds = 2 * program.timeout + START_SECONDS if program.is_ours else math.inf
        for left in range(restarts, -1, -1):
            hosts, job = fill_slots({h: self.slots[h] for h in looks}, self.ranks), uuid4().hex
            command = self._command(hosts, network)
            _say(shown(command))
            status, is_loss = attempt(command, self._variables(job), seconds, self._stop)
            if is_loss and not left:
                _say(f"spmd: the job was cut short, with status {status}; see --restarts")
            if not (is_loss and left):
                self.remote.sweep(hosts if status else (), job)
                break
            found = self.remote.look(self.slots)
            self.remote.sweep([host for host in hosts if isinstance(found[host], Look)], job)
            if self._stop.is_set():
                break
            looks, network = self._connect(found, may_leave_out=True)
            _say(f"spmd: restart {restarts - left + 1} of {restarts}, on {', '.join(looks)}")
        return status

    def _connect(
        self, found: dict[str, Look | str], may_leave_out: bool
    ) -> tuple[dict[str, Look], str | None]:
        """The hosts that can take part, and the network between them."""
        looks = _insist(found, may_leave_out)
        network, troubles = self.remote.choose_network(looks, self.interface)
        return _insist({**looks, **troubles}, may_leave_out), network

    def _variables(self, job: str) -> dict[str, str]:
        return mpirun.environment() | self.program.variables | {JOB_VARIABLE: job}

    def _command(self, hosts: Slots, network: str | None) -> list[str]:
        placement = mpirun.Placement(
            hosts, network, self.ssh, self.remote.is_local(next(iter(hosts)))
        )
        return mpirun.options(placement, self._variables(job="")) + self.program.words


def _insist(found: dict[str, Look | str], may_leave_out: bool) -> dict[str, Look]:
    looks = {host: each for host, each in found.items() if isinstance(each, Look)}
    troubles = [each for each in found.values() if isinstance(each, str)]
    if troubles and not (may_leave_out and looks):
        raise UserError(
            troubles[0] + f" ({len(troubles)} hosts are in trouble)" * (len(troubles) > 1)
        )
    for each in troubles:
        _say(f"spmd: leaving a host out: {each}")
    return looks


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
