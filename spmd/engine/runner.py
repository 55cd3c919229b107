"""A model loaded on every rank. Rank 0 orders the steps, and the others follow."""

import resource
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from spmd.comm.mailbox import Mailbox, Topic
from spmd.comm.world import World
from spmd.engine.loading import load
from spmd.engine.settings import ModelSettings
from spmd.engine.worker import Cost, Step
from spmd.io.errors import UserError


class RankReport(NamedTuple):
    peak_rss_bytes: int
    mean_step: Cost  # since the last report


class Runner:
    def __init__(self, world: World, settings: ModelSettings, output_rows: int = 1) -> None:
        """All ranks call this together."""
        self.world, self._mailbox = world, Mailbox(world.fatal_copy())
        loaded = load(world, settings, output_rows, self._mailbox)
        self.manifest, self.plan, self.context, self.ranks, self.worker = loaded
        self._chair = self.plan.stages[-1].ranks[0]  # who has the answers
        self._followers = [rank for rank in self.plan.ranks if rank]
        self._answers: deque[list[Any] | None] = deque()  # None where the chair will send them
        self._reported = Cost(), 0

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On rank 0, around its orders."""
        problem = None
        try:
            yield
        except UserError as error:  # raised between steps, so the others are listening
            problem = error
        self._order("stop")
        self._close(problem)

    def follow(self) -> None:
        """On the other ranks: does what rank 0 orders, until it is done."""
        while (order := self._mailbox.take(0, Topic.ORDER)) != "stop":
            if order == "report":
                self._report()
            elif (answers := self.worker.run(order)) is not None:
                self._mailbox.post([0], Topic.ANSWER, answers)
        self._close()

    def submit(self, step: Step) -> None:
        """Runs rank 0's part. In a pipeline, later stages go on with it while the next is begun."""
        self._mailbox.post(self._followers, Topic.ORDER, step)
        answers = self.worker.run(step)
        self._answers.append(answers if step.questions else [])

    def collect(self) -> list[Any]:
        """The answers of the oldest step that has not been collected."""
        answers = self._answers.popleft()
        return self._mailbox.take(self._chair, Topic.ANSWER) if answers is None else answers

    def check_tokens(self, tokens: Sequence[int]) -> None:
        if (highest := max(tokens, default=0)) >= self.manifest.spec.vocabulary:
            raise UserError(f"the tokenizer gave id {highest}, which the model has no row for")

    def report(self) -> list[RankReport]:
        self._order("report")
        return self._report()

    def _order(self, order: str) -> None:
        self._mailbox.post(range(1, self.world.size), Topic.ORDER, order)

    def _report(self) -> list[RankReport]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        (cost, steps), self._reported = self._reported, (self.worker.total, self.worker.steps)
        mean = self.worker.total.since(cost, self.worker.steps - steps)
        return self.world.collect(RankReport(peak, mean))

    def _close(self, problem: UserError | None = None) -> None:
        while self._answers:
            self.collect()
        self._mailbox.flush()
        self.worker.close()
        with self.world.together():
            if problem:
                raise problem
