"""The HTTP handlers: they parse requests, and stream the engine's output back."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from spmd.engine.engine import Engine
from spmd.protocol.anthropic.request import MessagesBody
from spmd.protocol.anthropic.response import MessagesBuilder
from spmd.protocol.blocks import BlockBuilder
from spmd.protocol.bodies import DetokenizeBody, TokenizeBody, read_body
from spmd.protocol.completions import ResponseBuilder
from spmd.protocol.errors import ApiError
from spmd.protocol.openai_responses.request import ResponsesBody
from spmd.protocol.openai_responses.response import ResponsesBuilder
from spmd.protocol.outputs import RequestOutput
from spmd.protocol.request_parser import ParsedRequest, RequestParser
from spmd.server.async_engine import AsyncEngine, RequestState
from spmd.server.metrics import Metrics

type Builder = ResponseBuilder | BlockBuilder
STATE = web.RequestKey("state", RequestState)
KEEP_ALIVE_SECONDS = 15  # a silent stream gets a comment this often, so that proxies keep it open
LARGE_BODY_BYTES = 16 << 10
LARGE_RESPONSE_BYTES = 16 << 10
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
        parser: RequestParser,
        name: str,
        queue: int,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._metrics, self._parser, self._name = Metrics(engine), parser, name
        self.async_engine = AsyncEngine(engine, self._metrics, loop)
        self._tokenizer, self._capacity = engine.prompts.tokenizer, engine.runner.sequences + queue
        self._model = {"id": name, "object": "model", "created": int(time.time())}
        self._model |= {"owned_by": "spmd", "max_model_len": engine.runner.context}
        # Large bodies take much time and memory. They get few threads, and hold up no small ones.
        self._small_body_pool, self._large_body_pool = ThreadPoolExecutor(8), ThreadPoolExecutor(2)
        self._parsing = 0
        self._states: set[RequestState] = set()

    def fail_all(self, error: ApiError) -> None:
        """Ends every request that is under way with this error."""
        for state in self._states:
            state.error = error
            state.changed.set()

    async def health(self, _: web.Request) -> web.StreamResponse:
        return json_response({"status": "ok"})

    async def models(self, _: web.Request) -> web.StreamResponse:
        return json_response({"object": "list", "data": [self._model]})

    async def model(self, request: web.Request) -> web.StreamResponse:
        if request.match_info["name"] != self._name:
            raise ApiError(f"the one model is {self._name}", "model", 404, "model_not_found")
        return json_response(self._model)

    async def metrics(self, _: web.Request) -> web.StreamResponse:
        await self.async_engine.refresh_metrics()
        text = generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        def tokens(data: bytes) -> list[int]:
            body = read_body(data, TokenizeBody)
            return self._tokenizer.encode(body.content, body.add_special)

        return json_response({"tokens": await self._parse_in_thread(tokens, request)})

    async def detokenize(self, request: web.Request) -> web.StreamResponse:
        def text(data: bytes) -> str:
            tokens = read_body(data, DetokenizeBody).tokens
            if max(tokens, default=0) >= self._tokenizer.size:
                raise ApiError(f"this model's tokens are below {self._tokenizer.size}", "tokens")
            return self._tokenizer.decode(tokens, keeps_special=True)

        return json_response({"content": await self._parse_in_thread(text, request)})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        parsed = await self._parse_in_thread(self._parser.chat, request)
        return await self._generate(parsed, ResponseBuilder(parsed, self._name), request)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        parsed = await self._parse_in_thread(self._parser.text, request)
        return await self._generate(parsed, ResponseBuilder(parsed, self._name), request)

    async def responses(self, request: web.Request) -> web.StreamResponse:
        def parse(data: bytes) -> tuple[ResponsesBody, ParsedRequest]:
            body = read_body(data, ResponsesBody)
            return body, self._parser.parse_chat(body.as_chat())

        body, parsed = await self._parse_in_thread(parse, request)
        builder = ResponsesBuilder(body, parsed, self._name, self._tokenizer)
        return await self._generate(parsed, builder, request)

    async def messages(self, request: web.Request) -> web.StreamResponse:
        def parse(data: bytes) -> ParsedRequest:
            return self._parser.parse_chat(read_body(data, MessagesBody).as_chat())

        parsed = await self._parse_in_thread(parse, request)
        return await self._generate(parsed, MessagesBuilder(parsed, self._name), request)

    async def count_tokens(self, request: web.Request) -> web.StreamResponse:
        def count(data: bytes) -> int:
            return self._parser.count_tokens(read_body(data, MessagesBody).as_chat())

        return json_response({"input_tokens": await self._parse_in_thread(count, request)})

    async def input_tokens(self, request: web.Request) -> web.StreamResponse:
        def count(data: bytes) -> int:
            return self._parser.count_tokens(read_body(data, ResponsesBody).as_chat())

        tokens = await self._parse_in_thread(count, request)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    async def _parse_in_thread[T](self, parse: Callable[[bytes], T], request: web.Request) -> T:
        data = await request.read()
        self._check_capacity(self._parsing + 1)
        self._parsing += 1
        try:
            pool = self._large_body_pool if len(data) > LARGE_BODY_BYTES else self._small_body_pool
            return await asyncio.wrap_future(pool.submit(parse, data))
        finally:
            self._parsing -= 1

    def _check_capacity(self, wanted: int) -> None:
        if wanted > self._capacity:
            message = (
                f"the server takes {self._capacity} answers at once, and is full; try again soon"
            )
            raise ApiError(message, None, 429, "queue_full")

    async def _generate(
        self, parsed: ParsedRequest, builder: Builder, request: web.Request
    ) -> web.StreamResponse:
        if len(parsed.choices) > self._capacity:
            raise ApiError(f"this server takes {self._capacity} choices at once", "n")
        self._check_capacity(self.async_engine.load + len(parsed.choices))
        request[STATE] = state = RequestState(parsed)
        self._states.add(state)
        self.async_engine.submit(state)
        try:  # if the client leaves, this task is cancelled
            if parsed.body.stream:
                return await _stream(state, builder, request)
            outputs = await _next_outputs(state)
            return await _render(lambda final: json_response(builder.response(final)), outputs)
        finally:
            self._states.discard(state)
            self.async_engine.abort(state)


async def _next_outputs(state: RequestState) -> dict[int, RequestOutput]:
    """Waits for new output, by choice. Without streaming, it comes when all choices are done."""
    await state.changed.wait()
    state.changed.clear()
    if state.error:
        raise state.error
    return state.take()


async def _render[T](
    write: Callable[[dict[int, RequestOutput]], T], outputs: dict[int, RequestOutput]
) -> T:
    """Returns `write(outputs)`. Large ones run in a thread, so as not to block the event loop."""
    size = sum(
        len(each.text) + 1000 * (len(each.tokens) + len(each.prompt_logprobs))
        for each in outputs.values()
    )
    return (
        await asyncio.to_thread(write, outputs) if size > LARGE_RESPONSE_BYTES else write(outputs)
    )


async def _stream(
    state: RequestState, builder: Builder, request: web.Request
) -> web.StreamResponse:
    """Sends server-sent events. Headers wait for a token, so early errors get an HTTP status."""
    response = web.StreamResponse(headers=STREAM_HEADERS)
    with suppress(ConnectionError):
        try:
            while not builder.is_done:
                data, deadline = b"", time.monotonic() + KEEP_ALIVE_SECONDS
                while not data:  # a tool call gives nothing until it is whole
                    try:
                        async with asyncio.timeout(deadline - time.monotonic()):
                            outputs = await _next_outputs(state)
                        data = await _render(builder.events, outputs)
                    except TimeoutError:
                        data = b": waiting\n\n"
                await response.prepare(request)
                await response.write(data)
        except ApiError as error:
            if not response.prepared:
                raise
            await response.write(builder.error_event(error))
    return response
