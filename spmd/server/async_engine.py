"""Between the server's event loop and the engine's thread. Neither ever waits for the other."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from spmd.engine.engine import Engine
from spmd.engine.request import Request, RequestOptions, TokenOutput
from spmd.server.errors import ApiError
from spmd.server.metrics import Metrics
from spmd.server.request_parser import ParsedRequest

REPORT_SECONDS = 0.25  # between two reports from the ranks, and the longest wait for one


class Finish(NamedTuple):
    reason: str
    prompt_tokens: int
    cached_tokens: int
    answer_tokens: int


@dataclass
class RequestOutput:
    """What one choice has generated since its handler last looked."""

    text: bytearray = field(default_factory=bytearray)  # UTF-8, which grows in place
    pieces: list[TokenOutput] = field(default_factory=list)  # only if logprobs are wanted
    finish: Finish | None = None


class RequestState:
    """An order under way. The engine's thread adds news, and the request's handler takes it."""

    def __init__(self, order: ParsedRequest) -> None:
        self.order, self.arrived = order, time.perf_counter()
        self.changed = asyncio.Event()
        self.problem: ApiError | None = None
        self.unfinished = len(order.choices)
        self._news: dict[int, RequestOutput] = {}  # by choice
        self._lock = threading.Lock()

    def add(self, choice: int, pieces: list[TokenOutput], finish: Finish | None) -> None:
        with self._lock:
            news = self._news.setdefault(choice, RequestOutput())
            news.text += "".join(piece.text for piece in pieces).encode()
            news.pieces += pieces if self.order.token_bytes else ()
            news.finish = finish
            self.unfinished -= finish is not None

    def take(self) -> dict[int, RequestOutput]:
        with self._lock:
            news, self._news = self._news, {}
        return dict(sorted(news.items()))


class AsyncEngine:
    def __init__(self, engine: Engine, metrics: Metrics, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._metrics, self._loop = engine, metrics, loop
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._requests: dict[
            RequestState, dict[Request, int]
        ] = {}  # those unfinished, and their choices
        self._submitted = self._ended = 0  # choices; each is counted by one thread alone
        self._reported, self._report_asked = asyncio.Event(), 0.0

    @property
    def load(self) -> int:
        """Choices that run or wait."""
        return self._submitted - self._ended

    def submit(self, ticket: RequestState) -> None:
        self._submitted += len(ticket.order.choices)
        self._tasks.put(partial(self._add, ticket))

    def withdraw(self, ticket: RequestState) -> None:
        self._tasks.put(partial(self._cancel, ticket))

    async def refresh_metrics(self) -> None:
        """During a long step, the last report will do."""
        if time.monotonic() > self._report_asked + REPORT_SECONDS:
            self._report_asked = time.monotonic()
            self._reported.clear()
            self._tasks.put(self._report)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._reported.wait(), REPORT_SECONDS)

    def stop(self) -> None:
        self._tasks.put(None)

    def run(self) -> None:
        """On the engine's thread, until `stop`."""
        engine = self._engine
        while True:
            while not (engine.is_busy and self._tasks.empty()):
                if not engine.is_busy:
                    engine.runner.mailbox.flush()  # messages move only while MPI is being called
                if not (task := self._tasks.get()):
                    return
                task()
            self._spread(engine.step())

    def _add(self, ticket: RequestState) -> None:
        order = ticket.order
        options = RequestOptions(
            is_raw=not order.parser,
            markers=order.markers,
            is_streamed=order.body.stream,
            group=ticket,
            cache_salt=order.body.owner,
            collects_logprobs=False,
        )
        self._requests[ticket] = {
            self._engine.add(prompt, sampling, options._replace(grammar=grammar)): n
            for n, (prompt, sampling, grammar, _) in enumerate(order.choices)
        }

    def _cancel(self, ticket: RequestState) -> None:
        for request in self._requests.pop(ticket):
            self._engine.cancel(request)
            self._ended += 1

    def _spread(self, progress: dict[Request, list[TokenOutput]]) -> None:
        due = set()
        for request, pieces in progress.items():
            ticket, finish = request.group, None
            assert isinstance(ticket, RequestState)
            if request.error:  # its handler withdraws it, with its other choices
                ticket.problem = ApiError(request.error, status=500, code="model_error")
                due.add(ticket)
                continue
            self._metrics.count(request, len(pieces), ticket.arrived)
            choice = self._requests[ticket][request]
            if done := request.completion:
                counts = len(done.prompt_token_ids), done.cached_tokens, len(done.token_ids)
                finish = Finish(done.finish_reason, *counts)
                del self._requests[ticket][request]
                self._ended += 1
            ticket.add(choice, pieces, finish)
            if ticket.order.body.stream or not ticket.unfinished:
                due.add(ticket)
        if due:
            self._loop.call_soon_threadsafe(_wake, due)

    def _report(self) -> None:
        self._metrics.note_ranks(self._engine.runner.report())
        self._loop.call_soon_threadsafe(self._reported.set)


def _wake(tickets: set[RequestState]) -> None:
    for ticket in tickets:
        ticket.changed.set()
