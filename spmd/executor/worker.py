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

REPORT_DELAY_SECONDS = 1  # a failing rank lets a lower one go first, so the user gets one message
StepResults = list[Sample | float | bytes | None]


class Step(Struct, array_like=True, tag=True):
    batch: Sequence[Segment]
    logits_requests: Sequence[SampleRequest | NllRequest | AllLogits]  # one for each output row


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
    ) -> None:
        self._shard = _LoadedShard(executable, communicator, sampler)

    @property
    def executable(self) -> Executable | None:
        return self._shard.executable if self._shard else None

    def run(self, step: Step) -> list[Any] | None:
        """Runs a step. On the sampling rank, returns the result of each logits request."""
        self._check_files()  # a pipeline's stage passes its result on before the step returns
        if not self._shard:
            return None
        (executable, _, sampler), requests = self._shard, step.logits_requests
        started, waited = time.monotonic_ns(), self._mailbox.waited
        top_k_filters = sampler.top_k_filters(requests) if sampler else []
        if top_k_filters:
            logits = executable.run_filtered(step.batch, top_k_filters)
        else:
            logits = executable.run(step.batch)
        self._check_files()
        results = sampler.result(requests, logits) if sampler and requests else None
        timeline, ended = executable.timeline, time.monotonic_ns()
        sync = float((timeline.clock[1:] - timeline.clock[:-1]) @ timeline.is_sync) / 1e9
        self._compute += (ended - started) / 1e9 - sync - (self._mailbox.waited - waited)
        self._sync += sync
        if self._recorder:
            self._recorder.add(step.batch, timeline, started, ended)
        return results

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
        channels: list[Mailbox | MpiCommunicator]
        channels = [self._mailbox, self._shard.communicator] if self._shard else [self._mailbox]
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
            self._shard.executable.close()
        if self._recorder:
            self._recorder.write()
