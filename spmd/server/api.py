"""The handlers of a server whose model is loaded."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from spmd.engine.engine import Engine
from spmd.server.async_engine import AsyncEngine, RequestOutput, RequestState
from spmd.server.bodies import DetokenizeBody, TokenizeBody, read_body
from spmd.server.errors import ApiError
from spmd.server.metrics import Metrics
from spmd.server.request_parser import ParsedRequest, RequestParser
from spmd.server.responses import ResponseBuilder

T = TypeVar("T")
QUIET_SECONDS = 15  # after which a stream gets a comment, so that proxies keep it open
LARGE_BODY_BYTES = 16 << 10
LARGE_REPLY_BYTES = 16 << 10
STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(value), status=status, content_type="application/json"
    )


class Api:
    def __init__(
        self,
        engine: Engine,
        orders: RequestParser,
        name: str,
        queue: int,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._metrics, self._orders, self._name = Metrics(engine), orders, name
        self.bridge = AsyncEngine(engine, self._metrics, loop)
        self._tokenizer, self._room = engine.prompts.tokenizer, engine.runner.sequences + queue
        self._model = {"id": name, "object": "model", "created": int(time.time())}
        self._model |= {"owned_by": "spmd", "max_model_len": engine.runner.context}
        # Large bodies are slow and take much memory, so few go at once, and small ones pass them.
        self._small_bodies, self._large_bodies = ThreadPoolExecutor(8), ThreadPoolExecutor(2)
        self._preparing = 0
        self._tickets: set[RequestState] = set()

    def fail_all(self, problem: ApiError) -> None:
        for ticket in self._tickets:
            ticket.problem = problem
            ticket.changed.set()

    async def health(self, _: web.Request) -> web.StreamResponse:
        return json_response({"status": "ok"})

    async def models(self, _: web.Request) -> web.StreamResponse:
        return json_response({"object": "list", "data": [self._model]})

    async def model(self, request: web.Request) -> web.StreamResponse:
        if request.match_info["name"] != self._name:
            raise ApiError(f"the one model is {self._name}", "model", 404, "model_not_found")
        return json_response(self._model)

    async def metrics(self, _: web.Request) -> web.StreamResponse:
        await self.bridge.refresh_metrics()
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        def tokens(data: bytes) -> list[int]:
            body = read_body(data, TokenizeBody)
            return self._tokenizer.encode(body.content, body.add_special)

        return json_response({"tokens": await self._prepare(tokens, request)})

    async def detokenize(self, request: web.Request) -> web.StreamResponse:
        def text(data: bytes) -> str:
            tokens = read_body(data, DetokenizeBody).tokens
            if max(tokens, default=0) >= self._tokenizer.size:
                raise ApiError(f"this model's tokens are below {self._tokenizer.size}", "tokens")
            return self._tokenizer.decode(tokens, keeps_special=True)

        return json_response({"content": await self._prepare(text, request)})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(self._orders.chat, request)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(self._orders.text, request)

    async def _prepare(self, work: Callable[[bytes], T], request: web.Request) -> T:
        data = await request.read()
        self._check_room(self._preparing + 1)
        self._preparing += 1
        try:
            pool = self._large_bodies if len(data) > LARGE_BODY_BYTES else self._small_bodies
            return await asyncio.wrap_future(pool.submit(work, data))
        finally:
            self._preparing -= 1

    def _check_room(self, wanted: int) -> None:
        if wanted > self._room:
            message = f"the server takes {self._room} answers at once, and is full; try again soon"
            raise ApiError(message, None, 429, "queue_full")

    async def _answer(
        self, read: Callable[[bytes], ParsedRequest], request: web.Request
    ) -> web.StreamResponse:
        order = await self._prepare(read, request)
        if len(order.choices) > self._room:
            raise ApiError(f"this server takes {self._room} choices at once", "n")
        self._check_room(self.bridge.load + len(order.choices))
        ticket, reply = RequestState(order), ResponseBuilder(order, self._name)
        self._tickets.add(ticket)
        self.bridge.submit(ticket)
        try:  # if the client leaves, this task is cancelled
            if order.body.stream:
                return await _stream(ticket, reply, request)
            return await _render(lambda news: json_response(reply.whole(news)), await _news(ticket))
        finally:
            self._tickets.discard(ticket)
            self.bridge.withdraw(ticket)


async def _news(ticket: RequestState) -> dict[int, RequestOutput]:
    """Unless it is streamed, that comes only once every choice has finished."""
    await ticket.changed.wait()
    ticket.changed.clear()
    if ticket.problem:
        raise ticket.problem
    return ticket.take()


async def _render(
    write: Callable[[dict[int, RequestOutput]], T], news: dict[int, RequestOutput]
) -> T:
    """A large reply is written on another thread, so that the event loop goes on serving."""
    size = sum(len(each.text) + 1000 * len(each.pieces) for each in news.values())
    return await asyncio.to_thread(write, news) if size > LARGE_REPLY_BYTES else write(news)


async def _stream(
    ticket: RequestState, reply: ResponseBuilder, request: web.Request
) -> web.StreamResponse:
    """Headers wait for the first token, so that a failure until then has a status to retry on."""

    def events(news: dict[int, RequestOutput]) -> bytes:
        return b"".join(map(_event, reply.chunks(news)))

    response = web.StreamResponse(headers=STREAM_HEADERS)
    with suppress(ConnectionError):
        try:
            while not reply.is_done:
                data, due = b"", time.monotonic() + QUIET_SECONDS
                while not data:  # a tool call gives nothing until it is whole
                    try:
                        async with asyncio.timeout(due - time.monotonic()):
                            news = await _news(ticket)
                        data = await _render(events, news)
                    except TimeoutError:
                        data = b": waiting\n\n"
                await response.prepare(request)
                await response.write(data + b"data: [DONE]\n\n" * reply.is_done)
        except ApiError as error:
            if not response.prepared:
                raise
            await response.write(_event(error.body))
    return response


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)
