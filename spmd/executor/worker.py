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
from spmd.executor.mtp_worker import BoundHead, DraftStep, MtpWorker
from spmd.executor.trace import Recorder
from spmd.io.open_file import FileChangedError, OpenFile
from spmd.kernels.backend import Executable, Segment, Timeline
from spmd.sampling.distributed_sampler import DistributedSampler
from spmd.sampling.logits_requests import AllLogits, NllRequest
from spmd.sampling.sampler import PromptTokenRequest, Sample, SampleRequest

REPORT_DELAY_SECONDS = 1  # a failing rank lets a lower one go first, so the user gets one message
StepResults = list[Sample | float | bytes | None]


class Step(Struct, array_like=True, tag=True):
    batch: Sequence[Segment]
    # One for each output row.
    logits_requests: Sequence[SampleRequest | PromptTokenRequest | NllRequest | AllLogits]
    mtp_slots: Sequence[int] = ()  # one for each segment, if an MTP head is to follow the step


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


class _LoadedShard(NamedTuple):
    executable: Executable
    communicator: MpiCommunicator
    sampler: DistributedSampler | None
    mtp: MtpWorker | None


class Worker:
    """Runs one rank's part of each step. A rank that is given no shard is idle."""

    def __init__(
        self, world: World, mailbox: Mailbox, recorder: Recorder | None, files: Sequence[OpenFile]
    ) -> None:
        """`files` hold the weights that this rank uses."""
        self._world, self._files = world, files
        self._mailbox, self._recorder = mailbox, recorder
        self._shard: _LoadedShard | None = None
        self._compute = self._sync = 0.0  # seconds, so far

    def set_shard(
        self,
        executable: Executable,
        communicator: MpiCommunicator,
        sampler: DistributedSampler | None,
        head: BoundHead | None,
    ) -> None:
        mtp = MtpWorker(head, executable, self._record) if head else None
        self._shard = _LoadedShard(executable, communicator, sampler, mtp)

    @property
    def executable(self) -> Executable | None:
        return self._shard.executable if self._shard else None

    @property
    def executables(self) -> list[Executable]:
        if not (shard := self._shard):
            return []
        return [shard.executable, *(shard.mtp.head.executables if shard.mtp else ())]

    def run(self, step: Step | DraftStep) -> list[Any] | None:
        """Runs a step. On the sampling rank, returns the result of each logits request."""
        self._check_files()  # a pipeline's stage passes its result on before the step returns
        if not self._shard:
            return None
        started, waited = time.monotonic(), self._sync + self._mailbox.waited
        if isinstance(step, DraftStep):
            results = self._shard.mtp.draft(step) if self._shard.mtp else None
        else:
            results = self._run_target(self._shard, step)
        self._compute += time.monotonic() - started - (self._sync + self._mailbox.waited - waited)
        return results

    def _run_target(self, shard: _LoadedShard, step: Step) -> list[Any] | None:
        (executable, _, sampler, mtp), requests = shard, step.logits_requests
        started = time.monotonic_ns()
        top_k_filters = sampler.top_k_filters(requests) if sampler else []
        if top_k_filters:
            logits = executable.run_filtered(step.batch, top_k_filters)
        else:
            logits = executable.run(step.batch)
        self._check_files()
        results = sampler.result(requests, logits) if sampler and requests else None
        self._record(step.batch, executable.timeline, started)
        if mtp and step.mtp_slots:
            mtp.follow(step.batch, step.mtp_slots)
        return results

    def _record(self, batch: Sequence[Segment], timeline: Timeline, started: int) -> None:
        self._sync += float((timeline.clock[1:] - timeline.clock[:-1]) @ timeline.is_sync) / 1e9
        if self._recorder:
            self._recorder.add(batch, timeline, started, time.monotonic_ns())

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
            time.sleep(REPORT_DELAY_SECONDS * min(world.rank, 2))
            where = "" if world.is_root else f"{world.label}: "
            with suppress(OSError, ValueError):
                print(f"\nspmd: error: {where}{error}", file=sys.stderr, flush=True)
                sys.stdout.flush()
            world.shutdown.run_hooks(reason)
            world.abort()

    @property
    def total(self) -> Cost:
        channels: list[Mailbox | MpiCommunicator] = [self._mailbox]
        if shard := self._shard:
            of_head = shard.mtp.head.communicator if shard.mtp else None
            channels += [each for each in (shard.communicator, of_head) if each]
        sent, received = sum(c.sent for c in channels), sum(c.received for c in channels)
        return Cost(self._compute * 1e3, (self._sync + self._mailbox.waited) * 1e3, sent, received)

    @property
    def paths(self) -> list[str]:
        """How the latest step's collectives travelled."""
        return self._shard.communicator.paths if self._shard else []

    def close(self) -> None:
        """All ranks call this together."""
        if self._shard:
            self._shard.communicator.close()
        for executable in self.executables:
            executable.close()
        if self._recorder:
            self._recorder.write()
