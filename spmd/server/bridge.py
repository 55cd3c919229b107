"""Between the server's event loop and the engine's thread. Neither ever waits for the other."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from spmd.generation.engine import Engine
from spmd.generation.request import Completion, Piece, Request
from spmd.server.errors import ApiError
from spmd.server.metrics import Metrics
from spmd.server.orders import Order

REPORT_SECONDS = 0.25  # between two reports from the ranks, and the longest wait for one


class News(NamedTuple):
    choice: int
    pieces: list[Piece]
    completion: Completion | None


class Ticket:
    """An order under way. The engine's thread adds news, and the request's handler takes it."""

    def __init__(self, order: Order) -> None:
        self.order, self.arrived = order, time.perf_counter()
        self.news: deque[News] = deque()
        self.changed = asyncio.Event()
        self.problem: ApiError | None = None
        self.requests: list[Request] = []


class Bridge:
    def __init__(self, engine: Engine, metrics: Metrics, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._metrics, self._loop = engine, metrics, loop
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._owners: dict[Request, tuple[Ticket, int]] = {}
        self._submitted = self._ended = 0  # choices; each is counted by one thread alone
        self._reported, self._report_asked = asyncio.Event(), 0.0

    @property
    def load(self) -> int:
        """Choices that run or wait."""
        return self._submitted - self._ended

    def submit(self, ticket: Ticket) -> None:
        self._submitted += len(ticket.order.choices)
        self._tasks.put(partial(self._add, ticket))

    def withdraw(self, ticket: Ticket) -> None:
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

    def _add(self, ticket: Ticket) -> None:
        order = ticket.order
        for n, (prompt, sampling, grammar, _) in enumerate(order.choices):
            request = self._engine.add(prompt, sampling, not order.parser, grammar, order.markers)
            self._owners[request] = ticket, n
            ticket.requests.append(request)

    def _cancel(self, ticket: Ticket) -> None:
        for request in ticket.requests:
            if self._owners.pop(request, None):
                self._engine.cancel(request)
                self._ended += 1

    def _spread(self, progress: dict[Request, list[Piece]]) -> None:
        due = []
        for request, pieces in progress.items():
            ticket, n = self._owners[request]
            self._metrics.count(request, len(pieces), ticket.arrived)
            if request.completion:
                del self._owners[request]
                self._ended += 1
            ticket.news.append(News(n, pieces, request.completion))
            if request.completion or ticket.order.body.stream:
                due.append(ticket)
        if due:
            self._loop.call_soon_threadsafe(_wake, due)

    def _report(self) -> None:
        self._metrics.note_ranks(self._engine.runner.report())
        self._loop.call_soon_threadsafe(self._reported.set)


def _wake(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.changed.set()
