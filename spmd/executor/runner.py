"""A model loaded on every rank. In each copy of it, one rank orders steps and the others follow."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from msgspec import Raw, Struct

from spmd.config import ModelSettings
from spmd.distributed.mailbox import Mailbox, Topic
from spmd.distributed.messages import encode
from spmd.distributed.world import World
from spmd.errors import UserError
from spmd.executor.loading import load
from spmd.executor.worker import Answers, Cost, Step
from spmd.kernels.backend import Segment
from spmd.kernels.formats import Floats
from spmd.planner.workload import Workload
from spmd.topology import host


class RankReport(NamedTuple):
    peak_rss_bytes: int
    rss_bytes: int
    host_bytes: int
    cost: Cost  # since the last report


class Told(Struct, array_like=True, tag=True):
    """A value for a user's script, which knows its type."""

    value: Raw


Order = Step | Told | Literal["report", "stop"]


class Runner:
    def __init__(
        self, world: World, settings: ModelSettings, workload: Workload, replicas: int | None = 1
    ) -> None:
        """All ranks call this together."""
        self.world, self.mailbox = world, Mailbox(world.fatal_copy())
        loaded = load(world, settings, workload, replicas, self.mailbox)
        self.manifest, decision, self.ranks, self.worker, self.pools, self.draft = loaded
        self.context = decision.context
        self.sequences, self.speculates = workload.sequences, settings.draft.lower() != "none"
        self.max_step_tokens = settings.max_step_tokens
        self.leaders, copy = decision.leaders, decision.copy_of(world.rank)
        self.plan, self._leader = decision.plans[copy], decision.leaders[copy]
        self._crew = decision.crews[copy][1:]
        self._working = [rank for rank in self.plan.ranks if rank != self._leader]
        self._chair = self.plan.stages[-1].ranks[0]  # who has the answers
        self._answers: deque[list[Any] | None] = deque()  # None where the chair will send them
        self._reported = Cost()
        # They end each step with the leader, so they are waiting for the next.
        self._own_stage = next((s.ranks for s in self.plan.stages if world.rank in s.ranks), ())
        self._watch_steps()

    def _watch_steps(self) -> None:
        self._progress = self.world.progress
        executables = [self.worker.executable] if self.worker.executable else []
        if self.draft:
            executables.append(self.draft.executable)
        self._progress.watch(executables, self.ranks[self.world.rank].device != "cpu")

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On a leader, around its orders."""
        problem = None
        try:
            yield
        except UserError as error:  # raised between steps, so the others are listening
            problem = error
        self.stop(problem)

    def stop(self, problem: UserError | None = None) -> None:
        self.mailbox.post(self._crew, Topic.ORDER, "stop")
        self.discard_answers()
        self._close(problem)

    def follow(self) -> None:
        """On the other ranks: does what the leader orders, until it stops."""
        while self.listen():
            pass

    def listen(self) -> Told | None:
        """Follows until the leader tells something, or stops."""
        while (order := self.mailbox.take(self._leader, Topic.ORDER, Order)) != "stop":
            if isinstance(order, Told):
                self.mailbox.flush()
                return order
            if order == "report":
                self._report()
                continue
            with self._progress:
                answers = self.worker.run(order)
            if answers is not None:
                self.mailbox.post([self._leader], Topic.ANSWER, answers)
        self._close()
        return None

    def tell(self, value: object) -> None:
        """Hands a value to all who listen. Their scripts may then make no MPI call for long."""
        while None in self._answers:
            self._answers[self._answers.index(None)] = self._take_answers()
        self.mailbox.post(self._crew, Topic.ORDER, Told(Raw(encode(value))))
        self.mailbox.flush()

    def submit(self, step: Step) -> None:
        """Runs the leader's part. In a pipeline, later stages go on while the next is begun."""
        with self._progress:
            self.mailbox.post(self._working, Topic.ORDER, step, ready=self._own_stage)
            answers = self.worker.run(step)
        self._answers.append(answers if step.questions else [])

    def run_draft(self, batch: Sequence[Segment]) -> Floats:
        """Returns the draft model's logits. The watchdog sees its steps like any other."""
        assert self.draft
        with self._progress:
            return self.draft.executable.run(batch)

    def collect(self) -> list[Any]:
        """The answers of the oldest step that has not been collected."""
        answers = self._answers.popleft()
        return self._take_answers() if answers is None else answers

    def _take_answers(self) -> list[Any]:
        with self._progress:
            return self.mailbox.take(self._chair, Topic.ANSWER, Answers)

    def discard_answers(self) -> None:
        while self._answers:
            self.collect()

    def report(self) -> list[RankReport]:
        """Of a job with one copy."""
        self.mailbox.post(self._crew, Topic.ORDER, "report")
        return self._report()

    def _report(self) -> list[RankReport]:
        earlier, self._reported = self._reported, self.worker.total
        own = RankReport(*host.memory_use(), self._reported.since(earlier))
        with self._progress:
            return self.world.collect(own, RankReport)

    def _close(self, problem: UserError | None = None) -> None:
        # After a problem, some may never be taken; the job then ends without them.
        if not self.world.any(problem is not None):
            self.mailbox.flush()
        self.mailbox.close()
        self._progress.watch([], is_on_device=False)
        self.worker.close()
        with self.world.together():
            if problem:
                raise problem
