"""One rank's shard, loaded and ready to step."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct

from spmd.comm.communicator import MpiCommunicator
from spmd.distributed.mailbox import Mailbox
from spmd.distributed.world import World
from spmd.executor.trace import Recorder
from spmd.io.open_file import FileChangedError, OpenFile
from spmd.kernels.backend import Executable, Segment
from spmd.sampling.distributed_sampler import DistributedSampler
from spmd.sampling.logits_requests import AllLogits, NllRequest
from spmd.sampling.sampler import Sample, SampleRequest

SPEAKING_SECONDS = 1  # that a failing rank leaves to a lower one, so that the user gets one message
Answers = list[Sample | float | bytes | None]


class Step(Struct, array_like=True, tag=True):
    batch: Sequence[Segment]
    questions: Sequence[
        SampleRequest | NllRequest | AllLogits
    ]  # one for each row whose logits are wanted


class Cost(NamedTuple):
    """What steps took on one rank."""

    compute_ms: float = 0
    sync_ms: float = 0
    sent_bytes: float = 0
    recv_bytes: float = 0

    def since(self, earlier: "Cost") -> "Cost":
        return Cost(*(now - then for now, then in zip(self, earlier, strict=True)))

    def per(self, tokens: int) -> "Cost":
        return Cost(*(each / max(tokens, 1) for each in self))


class _Share(NamedTuple):
    executable: Executable
    communicator: MpiCommunicator
    readout: DistributedSampler | None


class Worker:
    """It is idle unless it takes on a shard."""

    def __init__(
        self, world: World, mailbox: Mailbox, recorder: Recorder | None, files: Sequence[OpenFile]
    ) -> None:
        """`files` hold the weights that this rank uses."""
        self._world, self._files = world, files
        self._mailbox, self._recorder = mailbox, recorder
        self._share: _Share | None = None
        self._compute = self._sync = 0.0  # seconds, so far

    def take_on(
        self,
        executable: Executable,
        communicator: MpiCommunicator,
        readout: DistributedSampler | None,
    ) -> None:
        self._share = _Share(executable, communicator, readout)

    @property
    def executable(self) -> Executable | None:
        return self._share.executable if self._share else None

    def run(self, step: Step) -> list[Any] | None:
        """The answers, if this is the rank that gets them."""
        self._check_files()  # a pipeline's stage passes its result on before the step returns
        if not self._share:
            return None
        executable, _, readout = self._share
        started, waited = time.monotonic_ns(), self._mailbox.waited
        top_k_filters = readout.top_k_filters(step.questions) if readout else []
        logits = (
            executable.run_filtered(step.batch, top_k_filters)
            if top_k_filters
            else executable.run(step.batch)
        )
        self._check_files()
        answers = readout.answer(step.questions, logits) if readout and step.questions else None
        timeline, ended = executable.timeline, time.monotonic_ns()
        sync = float((timeline.clock[1:] - timeline.clock[:-1]) @ timeline.is_sync) / 1e9
        self._compute += (ended - started) / 1e9 - sync - (self._mailbox.waited - waited)
        self._sync += sync
        if self._recorder:
            self._recorder.add(step.batch, timeline, started, ended)
        return answers

    def _check_files(self) -> None:
        """Ends a job whose weights have changed. A single rank raises the error instead."""
        try:
            for file in self._files:
                file.check()
        except FileChangedError as error:
            world, reason = self._world, "its model file has changed"
            if world.size == 1:
                world.shutdown.run_hooks(reason)
                raise
            # The others may be inside the step, where no exception can reach them.
            time.sleep(SPEAKING_SECONDS * min(world.rank, 2))
            where = "" if world.is_root else f"{world.label}: "
            with suppress(OSError, ValueError):
                print(f"\nspmd: error: {where}{error}", file=sys.stderr, flush=True)
                sys.stdout.flush()
            world.shutdown.run_hooks(reason)
            world.abort()

    @property
    def total(self) -> Cost:
        carriers: list[Mailbox | MpiCommunicator]
        carriers = [self._mailbox, self._share.communicator] if self._share else [self._mailbox]
        sent, received = sum(c.sent for c in carriers), sum(c.received for c in carriers)
        return Cost(self._compute * 1e3, (self._sync + self._mailbox.waited) * 1e3, sent, received)

    @property
    def paths(self) -> list[str]:
        """How the latest step's collectives travelled."""
        return self._share.communicator.paths if self._share else []

    def close(self) -> None:
        """All ranks call this together."""
        if self._share:
            self._share.communicator.close()
            self._share.executable.close()
        if self._recorder:
            self._recorder.write()
