"""The engine that every command calls: requests go in, and each step gives some of their text."""

import time
from collections import deque
from itertools import takewhile
from typing import NamedTuple

from spmd.config import SamplingSettings
from spmd.engine.draft_model import DraftModel
from spmd.engine.kv_cache_manager import KVCacheManager
from spmd.engine.prompts import Prompts
from spmd.engine.request import Request, RequestOptions, TokenOutput
from spmd.engine.scheduler import ScheduledSequence, Scheduler
from spmd.engine.speculation import Draft, Speculator
from spmd.engine.step_budget import PrefillBudget
from spmd.executor.runner import Runner
from spmd.executor.worker import Step
from spmd.kernels.backend import Segment
from spmd.parallel.plan import MAX_DRAFT, STEP_ROWS, output_rows
from spmd.sampling.logits_requests import NOT_FINITE
from spmd.sampling.sampler import Sample
from spmd.text.stream import TextStream


class _Flight(NamedTuple):
    """A step whose answers are still to be collected."""

    turns: list[ScheduledSequence[Request]]
    drafts: dict[Request, Draft]
    drafting_s: float
    started: float


class Engine:
    """It runs on the rank that leads a copy of the model."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.prompts = runner, Prompts(runner.manifest, runner.context)
        self._stages, self._open = len(runner.plan.stages), set[Request]()
        self._budget = PrefillBudget()
        self._step_rows = min(runner.max_step_tokens or STEP_ROWS, STEP_ROWS)
        self._start_afresh()

    def _start_afresh(self) -> None:
        runner, self._speculator = self.runner, None
        if runner.speculates:
            draft = runner.draft
            model = DraftModel(runner.run_draft, draft.vocabulary, draft.pools) if draft else None
            self._speculator = Speculator(model)
        cache, spare = KVCacheManager(runner.pools), MAX_DRAFT * runner.speculates
        self._scheduler = Scheduler[Request](cache, runner.sequences, self._stages, spare)
        self._flights: deque[_Flight] = deque()
        runner.discard_answers()
        for request in self._open:
            request.tables, request.computed, request.is_awaited = [], 0, False
            self._scheduler.add(request)

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    @property
    def waiting(self) -> int:
        return self._scheduler.waiting

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def cache_use(self) -> float:
        return self._scheduler.cache.usage

    def add(
        self,
        prompt: list[int],
        settings: SamplingSettings,
        options: RequestOptions = RequestOptions(),
    ) -> Request:
        self.prompts.check(prompt, settings)
        tokenizer, room = self.prompts.tokenizer, self.runner.context - len(prompt)
        limit, text = min(settings.max_tokens or room, room), self.runner.manifest.header.text
        context, thinking = (
            (prompt, None) if options.is_raw else ((), self.prompts.thinking(prompt))
        )
        stream = TextStream(tokenizer, settings.stop, context, options.markers, thinking)
        request = Request(prompt, settings, limit, tokenizer.size, text, stream, options)
        self._open.add(request)
        self._scheduler.add(request)
        return request

    def cancel(self, request: Request) -> None:
        """It takes part in no further step, and gives no further text."""
        self._open.discard(request)
        self._scheduler.remove(request)

    def step(self) -> dict[Request, list[TokenOutput]]:
        """A request that has ended has its `completion`, or else its `error`."""
        try:
            return self._step()
        except KeyboardInterrupt:  # a notebook goes on, and pages may be listed but not written
            self._start_afresh()
            raise

    def _step(self) -> dict[Request, list[TokenOutput]]:
        while len(self._flights) < self._stages and (turns := self._schedule()):
            self._launch(turns)
        if not self._flights:
            return {}
        flight, answers = self._flights.popleft(), deque(self.runner.collect())
        seconds, progress = time.perf_counter() - flight.started, {}
        for request, draft in flight.drafts.items():
            drawn = [answers.popleft() for _ in range(1 + draft.sent)]
            if request in self._open:
                progress[request] = self._accept(request, draft, drawn)
        prefill_rows = sum(t.stop - t.start for t in flight.turns if t.stop - t.start > 1)
        self._budget.record(prefill_rows, seconds)
        if self._speculator and any(progress.values()) and not prefill_rows:
            rows = sum(1 + draft.sent for draft in flight.drafts.values())
            tokens = sum(map(len, progress.values()))
            self._speculator.time(len(flight.drafts), rows, tokens, seconds, flight.drafting_s)
        return progress

    def _schedule(self) -> list[ScheduledSequence[Request]]:
        is_watched = any(each.is_streamed and each.texts for each in self._scheduler.running)
        is_timed = is_watched and not self.runner.max_step_tokens
        max_prefill = self._budget.rows if is_timed else STEP_ROWS
        return self._scheduler.schedule(self._step_rows, max_prefill)

    def _launch(self, turns: list[ScheduledSequence[Request]]) -> None:
        began, drafts = time.perf_counter(), {t.sequence: Draft() for t in turns if t.is_last}
        if self._speculator:
            decoding = [t.sequence for t in turns if t.is_last and t.stop - t.start == 1]
            rows = self._step_rows - sum(turn.stop - turn.start for turn in turns)
            rows = min(rows, output_rows(self.runner.sequences) - len(drafts))
            drafts |= zip(decoding, self._speculator.propose(decoding, rows), strict=True)
        batch, questions = [], []
        for request, start, stop, page_tables, is_last in turns:
            guesses = drafts[request].tokens[: drafts[request].sent] if is_last else []
            outputs = len(guesses) + is_last
            batch.append(Segment(request.tokens[start:stop] + guesses, start, page_tables, outputs))
            questions += [request.draw(guesses[:n]) for n in range(outputs)]
        started = time.perf_counter()
        self.runner.submit(Step(batch, questions))
        self._flights.append(_Flight(turns, drafts, started - began, started))

    def _accept(
        self, request: Request, draft: Draft, rows: list[Sample | None]
    ) -> list[TokenOutput]:
        # A failed row fails the request only once no guess stands before it.
        drawn = [each for each in takewhile(bool, rows) if each]
        if not drawn:
            request.error = NOT_FINITE
            self.cancel(request)
            return []
        sent = len(drawn) - 1
        right = next((n for n in range(sent) if drawn[n].token != draft.tokens[n]), sent)
        pieces = request.accept(drawn[: right + 1])
        tokens = [piece.drawn.token for piece in pieces]
        self._scheduler.extend(request, tokens)
        if self._speculator:
            self._speculator.learn(draft, tokens)
        if request.completion:
            self.cancel(request)
        return pieces
