"""The HTTP server's thread. It listens from the start, and gives 503 until the model is loaded."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from importlib.resources import files

from aiohttp import web

from spmd.errors import TooLongError, UserError
from spmd.protocol.anthropic.response import anthropic_error
from spmd.protocol.errors import ApiError
from spmd.server.api import Api, json_response
from spmd.server.guards import Guard, listen
from spmd.server.request_log import request_log
from spmd.server.settings import MAX_BODY_BYTES, ServerSettings

type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
type Method = Callable[[Api, web.Request], Awaitable[web.StreamResponse]]
ROUTES: list[tuple[str, str, Method]] = [
    ("POST", "/chat/completions", Api.chat),
    ("POST", "/completions", Api.complete),
    ("POST", "/responses", Api.responses),
    ("POST", "/responses/input_tokens", Api.input_tokens),
    ("POST", "/messages", Api.messages),
    ("POST", "/messages/count_tokens", Api.count_tokens),
    ("POST", "/tokenize", Api.tokenize),
    ("POST", "/detokenize", Api.detokenize),
    ("GET", "/models", Api.models),
    ("GET", "/models/{name:.+}", Api.model),
    ("GET", "/health", Api.health),
    ("GET", "/metrics", Api.metrics),
]
PAGE_FILES = {
    "/": ("page.html", "html"),
    "/page.js": ("page.js", "javascript"),
    "/page.css": ("page.css", "css"),
}
SHUTDOWN_SECONDS = 0.3


class Listener:
    def __init__(self, settings: ServerSettings) -> None:
        self._socket, self._guard = listen(settings), Guard(settings)
        self.api: Api | None = None
        self._unavailable_reason = "the model is still loading"
        self.loop = asyncio.new_event_loop()
        # aiohttp would log the text of malformed requests, which may be private.
        logging.getLogger("aiohttp.server").addFilter(_is_server_error)
        self._runner = web.AppRunner(
            self._application(),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=SHUTDOWN_SECONDS,
        )
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(), self.loop).result()

    @property
    def url(self) -> str:
        address, port, *_ = self._socket.getsockname()
        return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def close(self, reason: str) -> None:
        """Stops serving, from any thread. Requests under way get a 503, which clients retry."""
        asyncio.run_coroutine_threadsafe(self._close(reason), self.loop).result()

    async def _start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=1024).start()

    async def _close(self, reason: str) -> None:
        api, self.api, self._unavailable_reason = (
            self.api,
            None,
            f"the server is stopping: {reason}",
        )
        if api:
            api.fail_all(self._unavailable())
            await asyncio.sleep(0.02)
            await self._runner.cleanup()

    def _unavailable(self) -> ApiError:
        return ApiError(f"{self._unavailable_reason}; try again soon", None, 503, "unavailable")

    def _application(self) -> web.Application:
        @web.middleware
        async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                self._guard.check(request)
                if (request.content_length or 0) > MAX_BODY_BYTES:
                    raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, 0)
                if request.method == "OPTIONS":
                    return web.Response(status=204)
                return await handler(request)
            except (UserError, web.HTTPException, web.RequestPayloadError, RecursionError) as error:
                return _error_response(error, request)

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(self._guard.headers(request))

        application = web.Application(
            middlewares=[request_log(), guarded], client_max_size=MAX_BODY_BYTES
        )
        application.on_response_prepare.append(add_headers)
        for verb, path, method in ROUTES:
            for prefix in ("/v1", ""):
                application.router.add_route(verb, prefix + path, self._handler(method))
        for path in PAGE_FILES:
            application.router.add_get(path, _page)
        return application

    def _handler(self, method: Method) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if not self.api:
                raise self._unavailable()
            return await method(self.api, request)

        return handle


async def _page(request: web.Request) -> web.StreamResponse:
    name, kind = PAGE_FILES[request.path]
    text = (files("spmd.server") / "page" / name).read_text(encoding="utf-8")
    return web.Response(text=text, content_type=f"text/{kind}")


def _error_response(error: Exception, request: web.Request) -> web.Response:
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        error = ApiError(f"a body may have {MAX_BODY_BYTES} bytes", status=413)
    elif isinstance(error, web.HTTPNotFound | web.HTTPMethodNotAllowed):
        served = ", ".join(f"{verb} /v1{path}" for verb, path, _ in ROUTES if "{" not in path)
        error = ApiError(f"{error.reason}; this server has {served}", status=error.status)
    elif isinstance(error, web.HTTPException):
        error = ApiError(error.reason, status=error.status)
    elif isinstance(error, TooLongError):
        error = ApiError(str(error), code="context_length_exceeded")
    elif isinstance(error, RecursionError):
        error = ApiError("the request is nested too deeply")
    api_error = error if isinstance(error, ApiError) else ApiError(str(error))
    is_anthropic = request.path.removeprefix("/v1").startswith("/messages")
    body = anthropic_error(api_error) if is_anthropic else api_error.body
    response = json_response(body, api_error.status)
    if api_error.status in (429, 503):
        response.headers["Retry-After"] = "1" if api_error.status == 429 else "5"
    return response


def _is_server_error(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not type(error).__module__.startswith("aiohttp")
