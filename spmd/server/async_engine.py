"""Connects the server's event loop to the engine's thread, so that neither blocks the other."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from spmd.engine.engine import Engine
from spmd.engine.request import Request, RequestOptions, TokenOutput
from spmd.protocol.errors import ApiError
from spmd.protocol.generation import add_choices
from spmd.protocol.outputs import FinishInfo, RequestOutput
from spmd.protocol.request_parser import ParsedRequest
from spmd.server.metrics import Metrics

REPORT_SECONDS = 0.25  # the least time between the ranks' reports, and the longest wait for one


class RequestState:
    """An HTTP request under way. The engine's thread adds output, and the handler takes it."""

    def __init__(self, parsed: ParsedRequest) -> None:
        self.parsed, self.arrived = parsed, time.perf_counter()
        self.changed = asyncio.Event()
        self.error: ApiError | None = None
        self.unfinished, self.generated, self.cached = len(parsed.choices), 0, 0
        self.first_token_at: float | None = None
        self._outputs: dict[int, RequestOutput] = {}  # by choice
        self._lock = threading.Lock()

    def add(
        self, choice: int, request: Request, tokens: list[TokenOutput], finish: FinishInfo | None
    ) -> None:
        with self._lock:
            output = self._outputs.setdefault(choice, RequestOutput())
            output.text += "".join(token.text for token in tokens).encode()
            if self.parsed.token_bytes:
                output.tokens += tokens
            if len(request.texts) == len(tokens):  # they are its first
                output.prompt_logprobs = request.prompt_samples
            output.finish = finish
            self.unfinished -= finish is not None
            self.generated += len(tokens)
            self.cached += finish.cached_tokens if finish else 0
            self.first_token_at = self.first_token_at or time.perf_counter()

    def describe(self) -> str:
        """Its sizes for the log, over all choices."""
        prompts = sum(len(choice.prompt) for choice in self.parsed.choices)
        sizes = f"{prompts} prompt tokens ({self.cached} cached), {self.generated} generated"
        if not self.first_token_at:
            return sizes
        return f"{sizes}, the first after {self.first_token_at - self.arrived:.2f} s"

    def take(self) -> dict[int, RequestOutput]:
        with self._lock:
            outputs, self._outputs = self._outputs, {}
        return dict(sorted(outputs.items()))


class AsyncEngine:
    def __init__(self, engine: Engine, metrics: Metrics, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._metrics, self._loop = engine, metrics, loop
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # Each HTTP request's unfinished engine requests, with the index of the choice of each.
        self._requests: dict[RequestState, dict[Request, int]] = {}
        # Counts of choices. Each has only one thread that writes it, so they need no lock.
        self._submitted = self._ended = 0
        self._reported, self._report_requested = asyncio.Event(), 0.0

    @property
    def load(self) -> int:
        """The number of choices that are running or waiting."""
        return self._submitted - self._ended

    def submit(self, state: RequestState) -> None:
        self._submitted += len(state.parsed.choices)
        self._tasks.put(partial(self._add, state))

    def abort(self, state: RequestState) -> None:
        """Cancels the choices that are unfinished, and forgets the request."""
        self._tasks.put(partial(self._cancel, state))

    async def refresh_metrics(self) -> None:
        """Fetches the ranks' counters. If a long step delays them, the earlier values stay."""
        if time.monotonic() > self._report_requested + REPORT_SECONDS:
            self._report_requested = time.monotonic()
            self._reported.clear()
            self._tasks.put(self._report)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._reported.wait(), REPORT_SECONDS)

    def stop(self) -> None:
        self._tasks.put(None)

    def run(self) -> None:
        """Steps the engine and runs submitted tasks between the steps, until `stop` is called."""
        engine = self._engine
        while True:
            while not (engine.is_busy and self._tasks.empty()):
                if not engine.is_busy:
                    engine.runner.mailbox.flush()  # messages move only while MPI is being called
                if not (task := self._tasks.get()):
                    return
                task()
            self._publish(engine.step())

    def _add(self, state: RequestState) -> None:
        is_streamed = state.parsed.body.stream
        options = RequestOptions(is_streamed=is_streamed, group=state, collects_logprobs=False)
        requests = add_choices(self._engine, state.parsed, options)
        self._requests[state] = {request: n for n, request in enumerate(requests)}

    def _cancel(self, state: RequestState) -> None:
        for request in self._requests.pop(state):
            self._engine.cancel(request)
            self._ended += 1

    def _publish(self, progress: dict[Request, list[TokenOutput]]) -> None:
        """Hands one step's tokens to their requests, and wakes the handlers that have work."""
        to_wake = set()
        for request, tokens in progress.items():
            state = request.group
            assert isinstance(state, RequestState)
            if request.error:  # the handler then aborts the other choices
                state.error = ApiError(request.error, status=500, code="model_error")
                to_wake.add(state)
                continue
            self._metrics.record_tokens(request, len(tokens), state.arrived)
            choice = self._requests[state][request]
            if finish := FinishInfo.of(request):
                del self._requests[state][request]
                self._ended += 1
            state.add(choice, request, tokens, finish)
            if state.parsed.body.stream or not state.unfinished:
                to_wake.add(state)
        if to_wake:
            self._loop.call_soon_threadsafe(_wake, to_wake)

    def _report(self) -> None:
        self._metrics.record_ranks(self._engine.runner.report())
        self._loop.call_soon_threadsafe(self._reported.set)


def _wake(states: set[RequestState]) -> None:
    for state in states:
        state.changed.set()
