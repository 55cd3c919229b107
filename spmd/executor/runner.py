"""A model loaded on every rank. In each replica, the leader sends steps and the others run them."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Raw, Struct

from spmd.config import ModelSettings
from spmd.distributed.mailbox import Mailbox, Topic
from spmd.distributed.messages import encode
from spmd.distributed.world import World
from spmd.errors import UserError
from spmd.executor.loading import load
from spmd.executor.mtp_worker import DraftStep
from spmd.executor.routes import Routes
from spmd.executor.worker import Cost, Step, StepResults
from spmd.kernels.backend import Segment
from spmd.kernels.formats import Floats
from spmd.planner.workload import Workload
from spmd.topology import host


class RankReport(NamedTuple):
    peak_rss_bytes: int
    rss_bytes: int
    host_bytes: int
    cost: Cost  # since the last report


class Broadcast(Struct, array_like=True, tag=True):
    """A value that the leader broadcasts to a user's script, which knows its type."""

    value: Raw


Command = Step | DraftStep | Broadcast | Literal["report", "stop"]


class Runner:
    def __init__(
        self, world: World, settings: ModelSettings, workload: Workload, replicas: int | None = 1
    ) -> None:
        """All ranks call this together."""
        self.world, self.mailbox = world, Mailbox(world.fatal_copy())
        self.chat_template = _shared_template(world, settings.chat_template)
        loaded = load(world, settings, workload, replicas, self.mailbox)
        self.manifest, decision, self.ranks, self.worker = loaded[:4]
        self.pools, self.states, self.draft = loaded.pools, loaded.states, loaded.draft
        self.context = decision.context
        self.sequences, self.speculates = decision.sequences, settings.draft.lower() != "none"
        self.max_step_tokens = settings.max_step_tokens
        self.leaders, replica = decision.leaders, decision.replica_of(world.rank)
        self.plan, self._leader = decision.plans[replica], decision.leaders[replica]
        self.mtp = decision.mtp_plans[replica]
        mtp_ranks = self.mtp.within(self.plan).ranks if self.mtp else []
        self._routes = Routes.of(world.rank, decision.replica_ranks[replica], self.plan, mtp_ranks)
        self._sampling_rank = self.plan.stages[-1].ranks[0]
        self._results: deque[list[Any] | None] = deque()  # None until the sampling rank sends them
        self._reported = Cost()
        # These ranks end each step together with this one, so they are waiting for the next.
        self._own_stage = {n for s in self.plan.stages if world.rank in s.ranks for n in s.ranks}
        self._watch_steps()

    def _watch_steps(self) -> None:
        self._progress = self.world.progress
        executables = self.worker.executables
        if self.draft:
            executables.append(self.draft.executable)
        self._progress.watch(executables, self.ranks[self.world.rank].device != "cpu")

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Goes around a leader's work, and stops the followers when that ends."""
        problem = None
        try:
            yield
        except UserError as error:  # raised between steps, so the others are listening
            problem = error
        self.stop(problem)

    def stop(self, problem: UserError | None = None) -> None:
        self._pass_on("stop")
        self.discard_results()
        self._close(problem)

    def follow(self) -> None:
        """Runs the leader's steps on another rank, until the leader stops."""
        while self.listen():
            pass

    def listen(self) -> Broadcast | None:
        """Runs the leader's steps until it broadcasts a value, which is returned, or stops."""
        while (command := self._take_command()) != "stop":
            if isinstance(command, Broadcast):
                self.mailbox.flush()
                return command
            if command == "report":
                self._report()
                continue
            with self._progress:
                results = self.worker.run(command)
            if results is not None:
                self.mailbox.post([self._leader], Topic.RESULT, results)
        self._close()
        return None

    def _take_command(self) -> Command:
        assert self._routes.source is not None
        command: Command = self.mailbox.take(self._routes.source, Topic.COMMAND, Command)
        self._pass_on(command)
        return command

    def _pass_on(self, command: Command) -> None:
        if isinstance(command, Step | DraftStep):
            ranks = self._routes.steps if isinstance(command, Step) else self._routes.drafts
            self.mailbox.post(ranks, Topic.COMMAND, command, ready=self._own_stage)
        else:
            self.mailbox.post(self._routes.everything_else, Topic.COMMAND, command)

    def broadcast(self, value: object) -> None:
        """Broadcasts a value to the followers, whose scripts may then leave MPI alone for long."""
        while None in self._results:
            self._results[self._results.index(None)] = self._receive_results()
        self._pass_on(Broadcast(Raw(encode(value))))
        self.mailbox.flush()

    def submit(self, step: Step | DraftStep) -> None:
        """Runs the leader's part. In a pipeline, later stages go on while the next is begun."""
        with self._progress:
            self._pass_on(step)
            results = self.worker.run(step)
        self._results.append(results if step.logits_requests else [])

    def run_draft(self, batch: Sequence[Segment]) -> Floats:
        """Returns the draft model's logits. The watchdog sees its steps like any other."""
        assert self.draft
        with self._progress:
            return self.draft.executable.run(batch)

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._results)

    @property
    def has_result(self) -> bool:
        """Whether `collect` would return without waiting."""
        if self._results and self._results[0] is None:
            return self.mailbox.has(self._sampling_rank, Topic.RESULT)
        return bool(self._results)

    def collect(self) -> list[Any]:
        """Returns the results of the oldest step that has not been collected."""
        results = self._results.popleft()
        return self._receive_results() if results is None else results

    def _receive_results(self) -> list[Any]:
        with self._progress:
            return self.mailbox.take(self._sampling_rank, Topic.RESULT, StepResults)

    def discard_results(self) -> None:
        while self._results:
            self.collect()

    def report(self) -> list[RankReport]:
        """Returns each rank's memory use and costs. The job must have one replica."""
        self._pass_on("report")
        return self._report()

    def _report(self) -> list[RankReport]:
        earlier, self._reported = self._reported, self.worker.total
        own = RankReport(*host.memory_use(), self._reported.since(earlier))
        with self._progress:
            return self.world.collect(own, RankReport)

    def _close(self, problem: UserError | None = None) -> None:
        # After a problem, some messages may never be received; the job then ends without them.
        if not self.world.any(problem is not None):
            self.mailbox.flush()
        self.mailbox.close()
        self._progress.watch([], is_on_device=False)
        self.worker.close()
        if self.draft:
            self.draft.executable.close()
        with self.world.together():
            if problem:
                raise problem


def _shared_template(world: World, path: Path | None) -> str | None:
    """Returns the text of --chat-template, which only rank 0 needs to have."""
    source = None
    with world.together():
        if world.is_root and path:
            from spmd.text.template import read_template  # saves the other ranks' memory

            source = read_template(path)
    return world.share(source, str | None)
