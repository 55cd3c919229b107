"""One rank's shard, loaded and ready to step."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from spmd.comm.link import Link
from spmd.comm.mailbox import Mailbox
from spmd.engine.questions import Question
from spmd.engine.readout import Readout
from spmd.engine.trace import Recorder
from spmd.kernels.backend import Executable, Segment


class Step(NamedTuple):
    batch: Sequence[Segment]
    questions: Sequence[Question]  # one for each row whose logits are wanted


class Cost(NamedTuple):
    """What steps took on one rank."""

    compute_ms: float = 0
    sync_ms: float = 0
    sent_bytes: float = 0
    recv_bytes: float = 0

    def since(self, earlier: "Cost", steps: int = 1) -> "Cost":
        return Cost(
            *((now - then) / max(steps, 1) for now, then in zip(self, earlier, strict=True))
        )


class Worker:
    def __init__(
        self,
        executable: Executable,
        link: Link,
        mailbox: Mailbox,
        readout: Readout | None,
        recorder: Recorder | None,
    ) -> None:
        self.executable, self.link, self.recorder = executable, link, recorder
        self._mailbox, self._readout = mailbox, readout
        self._compute = self._sync = 0.0  # seconds, so far
        self.steps = 0

    def run(self, step: Step) -> list[Any] | None:
        """The answers, if this is the rank that gets them."""
        started, waited = time.monotonic_ns(), self._mailbox.waited
        logits, answers = self.executable.run(step.batch), None
        if self._readout and step.questions:
            answers = self._readout.answer(step.questions, logits)
        timeline, ended = self.executable.timeline, time.monotonic_ns()
        sync = float((timeline.clock[1:] - timeline.clock[:-1]) @ timeline.is_sync) / 1e9
        self._compute += (ended - started) / 1e9 - sync - (self._mailbox.waited - waited)
        self._sync += sync
        self.steps += 1
        if self.recorder:
            self.recorder.add(step.batch, timeline, started, ended)
        return answers

    @property
    def total(self) -> Cost:
        link, mailbox = self.link, self._mailbox
        sent, received = link.sent + mailbox.sent, link.received + mailbox.received
        return Cost(self._compute * 1e3, (self._sync + mailbox.waited) * 1e3, sent, received)
