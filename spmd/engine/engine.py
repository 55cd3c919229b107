"""The engine that every command calls: requests go in, and each step gives some of their text."""

import time
from collections import deque
from itertools import takewhile
from typing import NamedTuple

from spmd.config import SamplingSettings
from spmd.engine.draft_model import DraftModel
from spmd.engine.kv_cache_manager import KVCacheManager
from spmd.engine.mtp_drafter import MtpDrafter
from spmd.engine.prompt_logprobs import LogprobsCache, PromptLogprobs
from spmd.engine.prompts import Prompts
from spmd.engine.request import Request, RequestOptions, TokenOutput
from spmd.engine.scheduler import ScheduledSequence, Scheduler
from spmd.engine.sequence import Window
from spmd.engine.speculation import Speculator
from spmd.engine.step_budget import PrefillBudget
from spmd.executor.runner import Runner
from spmd.executor.worker import Step
from spmd.kernels.backend import MAX_DRAFT, PAGE, Segment, pages_for
from spmd.parallel.plan import STEP_ROWS, output_rows
from spmd.sampling.logits_requests import NOT_FINITE
from spmd.sampling.sampler import Sample
from spmd.text.stream import TextStream


class _StepInFlight(NamedTuple):
    """A step that has been submitted, and whose samples are still to be collected."""

    scheduled: list[ScheduledSequence[Request]]
    windows: dict[Request, Window]
    scored: dict[Request, range]  # the rows that give prompt logprobs
    drafting_s: float
    started: float


class Engine:
    """Schedules requests, runs steps and returns their output, on the leader of a replica."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.prompts = Prompts(runner.manifest, runner.context, runner.chat_template)
        self._stages, self._unfinished = len(runner.plan.stages), set[Request]()
        self._budget = PrefillBudget()
        self._step_rows = min(runner.max_step_tokens or STEP_ROWS, STEP_ROWS)
        pages = [pages_for(runner.context), *(pool.pages for pool in runner.pools)]
        self._logprobs_cache = LogprobsCache(max(pages))
        self._reset()

    def _reset(self) -> None:
        """Empties the KV cache, and queues every unfinished request again."""
        runner, self._speculator = self.runner, None
        self._mtp = MtpDrafter(runner) if runner.mtp else None
        if runner.speculates:
            draft = runner.draft
            model = draft and DraftModel(
                runner.run_draft, draft.vocabulary, KVCacheManager(draft.pools, draft.states)
            )
            self._speculator = Speculator(model or self._mtp)
        cache, spare = KVCacheManager(runner.pools, runner.states), MAX_DRAFT * runner.speculates
        self._scheduler = Scheduler[Request](cache, runner.sequences, self._stages, spare)
        self._in_flight: deque[_StepInFlight] = deque()
        runner.discard_results()
        for request in self._unfinished:
            request.tables, request.computed = [], 0
            request.drop_windows()
            self._scheduler.add(request)

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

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
        tokenizer, text = self.prompts.tokenizer, self.runner.manifest.header.text
        room = self.runner.context - len(prompt)
        limit = room if settings.max_tokens is None else min(settings.max_tokens, room)
        context = prompt if options.is_raw else ()
        thinking = None if options.is_raw else self.prompts.thinking(prompt)
        stream = TextStream(tokenizer, settings.stop, context, options.markers, thinking)
        request = Request(prompt, settings, limit, tokenizer.size, text, stream, options)
        # In a chat, the first stop token ends the system prompt, which other chats will share.
        first_turn = next((n for n, token in enumerate(prompt) if token in text.stop_ids), 0)
        request.branch_points.add(first_turn // PAGE)
        request.reasoning_start = self.prompts.reasoning_start(prompt)
        if (top := settings.prompt_logprobs) is not None:
            request.prompt_logprobs = logprobs = PromptLogprobs(
                prompt, options.first_scored, top, request.page_hash, self._logprobs_cache
            )
            request.branch_points.add(logprobs.first_row // PAGE)  # other endings start there
        self._unfinished.add(request)
        self._scheduler.add(request)
        return request

    def cancel(self, request: Request) -> None:
        """Removes a request from all further steps, and drops its output that is under way."""
        self._unfinished.discard(request)
        self._scheduler.remove(request)
        request.drop_windows()

    def step(self) -> dict[Request, list[TokenOutput]]:
        """Runs a step, and returns the new tokens of each request.

        A request that has ended has its `completion`, or else its `error`.
        """
        try:
            return self._step()
        except KeyboardInterrupt:
            # A notebook carries on after this, and the prefix cache may list unwritten pages.
            self._reset()
            raise

    def _step(self) -> dict[Request, list[TokenOutput]]:
        while len(self._in_flight) < self._stages and (scheduled := self._schedule()):
            began = time.perf_counter()
            self._add_drafts(scheduled)
            self._submit(scheduled, began)
        while len(self._in_flight) < self._stages and self._submit_ahead():
            pass
        if not self._in_flight:
            return {}
        step, samples = self._in_flight.popleft(), deque(self.runner.collect())
        seconds, outputs = time.perf_counter() - step.started, dict[Request, list[TokenOutput]]()
        for request, scored in step.scored.items():
            if scored and not self._score(request, scored, [samples.popleft() for _ in scored]):
                outputs[request] = []
            if window := step.windows.get(request):
                own = [samples.popleft() for _ in range(window.rows)]
                if window in request.windows:
                    outputs[request] = self._accept(request, own)
        prefill_rows = sum(each.rows for each in step.scheduled if each.rows > 1)
        if prefill_rows or outputs:  # a dropped window may have lain there since the last answer
            self._budget.record(prefill_rows, seconds)
        if self._speculator and any(outputs.values()) and not prefill_rows:
            rows = sum(window.rows for window in step.windows.values())
            tokens = sum(map(len, outputs.values()))
            self._speculator.record_step(len(step.windows), rows, tokens, seconds, step.drafting_s)
        return outputs

    def _schedule(self) -> list[ScheduledSequence[Request]]:
        is_streaming = any(each.is_streamed and each.texts for each in self._scheduler.running)
        limits_time = is_streaming and not self.runner.max_step_tokens
        max_prefill = self._budget.rows if limits_time else STEP_ROWS
        return self._scheduler.schedule(self._step_rows, max_prefill)

    @property
    def _max_windows(self) -> int:
        """How many windows each running request can have in flight."""
        runner = self.runner
        # A recurrent state cannot be cut back, and an MTP head drafts from verified rows.
        if runner.states or runner.mtp or (runner.draft and runner.draft.states):
            return 1
        return max(self._stages // max(self.running, 1), 1)

    def _add_drafts(self, scheduled: list[ScheduledSequence[Request]]) -> None:
        if not self._speculator:
            return
        decoding = [each.sequence for each in scheduled if each.is_last and each.rows == 1]
        outputs = sum(s.is_last + len(s.sequence.scored_rows(s.start, s.stop)) for s in scheduled)
        spare_outputs = output_rows(self.runner.sequences) - outputs
        rows = min(self._step_rows - sum(each.rows for each in scheduled), spare_outputs)
        if (windows := self._max_windows) > 1:
            for request in decoding:
                share = rows // len(decoding)
                request.send_drafts(self._speculator.propose_window(request, share, windows, False))
            return
        for request, draft in zip(decoding, self._speculator.propose(decoding, rows), strict=True):
            request.draft, request.windows[0].rows = draft, 1 + draft.sent

    def _submit_ahead(self) -> bool:
        """Submits one more window for a request whose last is in flight, if that is worthwhile.

        A result that has arrived comes first, since it may spoil the window.
        """
        if not self._speculator or (windows := self._max_windows) == 1 or self.runner.has_result:
            return False
        began, scheduler = time.perf_counter(), self._scheduler
        waiting = [each for each in scheduler.running if each.has_step_in_flight]
        for request in sorted(waiting, key=lambda each: len(each.windows)):
            scheduler.reserve_drafts(request)
            rows = min(self._step_rows, STEP_ROWS - request.draft.sent)  # as the draft model can
            count = self._speculator.propose_window(request, rows, windows, True)
            if self.runner.has_result:
                break
            if count:
                self._submit([scheduler.schedule_ahead(request, count)], began)
                return True
        return False

    def _submit(self, scheduled: list[ScheduledSequence[Request]], began: float) -> None:
        windows = {each.sequence: each.sequence.windows[-1] for each in scheduled if each.is_last}
        batch, logits_requests, scored = [], [], {}
        for request, start, stop, page_tables, is_last, state in scheduled:
            sent = request.draft.tokens[: request.draft.sent]
            draft = sent[stop - len(request.tokens) :] if is_last else []
            tokens = request.tokens[start:stop] + draft
            outputs = windows[request].rows if is_last else 0
            scored[request] = rows = request.scored_rows(start, stop)
            batch.append(
                Segment(tokens, start, page_tables, len(rows) + outputs, len(draft), state)
            )
            logits_requests += request.prompt_requests(rows)
            lengths = range(len(sent) + 1 - outputs, len(sent) + 1)
            logits_requests += [request.sample_request(sent[:n]) for n in lengths]
        slots = self._mtp.slots(each.sequence for each in scheduled) if self._mtp else ()
        started = time.perf_counter()
        self.runner.submit(Step(batch, logits_requests, slots))
        self._in_flight.append(_StepInFlight(scheduled, windows, scored, started - began, started))

    def _score(self, request: Request, rows: range, results: list[Sample | None]) -> bool:
        """Records prompt logprobs. Returns False if they have made the request fail."""
        if request not in self._unfinished or not request.prompt_logprobs:
            return True
        if not all(results):
            self._fail(request)
            return False
        request.prompt_logprobs.add(rows.start, [each for each in results if each])
        return True

    def _fail(self, request: Request) -> None:
        request.error = NOT_FINITE
        self.cancel(request)

    def _accept(self, request: Request, rows: list[Sample | None]) -> list[TokenOutput]:
        """Appends the draft tokens that the target model sampled too, and the token after them."""
        # Logits that are not finite fail the request only if no draft token comes before them.
        samples = [each for each in takewhile(bool, rows) if each]
        if not samples:
            self._fail(request)
            return []
        draft, checked = request.draft, len(samples) - 1
        rejected = (n for n in range(checked) if samples[n].token != draft.tokens[n])
        outputs = request.accept(samples[: next(rejected, checked) + 1])
        tokens = [sample.token for sample in samples[: len(outputs)]]
        if tokens:
            self._scheduler.extend(request, tokens)
            if self._speculator:
                self._speculator.learn(draft, tokens)
        if request.completion:
            self.cancel(request)
        return outputs
