"""A log line for each request, with its sizes and times. It has nothing that a client wrote."""

import logging
import threading
import time
from contextlib import suppress
from queue import Full, Queue

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from spmd.server.api import STATE

log = logging.getLogger(__name__)
MAX_WAITING = 1000  # lines; more are dropped


def request_log() -> Middleware:
    """A thread writes the lines, so that a log which nobody reads cannot hold up the server."""
    lines = Queue[str](MAX_WAITING)

    def write() -> None:
        while True:
            log.info("%s", lines.get())

    @web.middleware
    async def logged(request: web.Request, handler: Handler) -> web.StreamResponse:
        started, outcome = time.perf_counter(), "dropped"
        try:
            response = await handler(request)
            outcome = str(response.status)
            return response
        finally:
            if request.method == "POST":  # monitors and the chat page poll the rest
                with suppress(Full):
                    lines.put_nowait(_line(request, outcome, time.perf_counter() - started))

    threading.Thread(target=write, daemon=True).start()
    return logged


def _line(request: web.Request, outcome: str, seconds: float) -> str:
    route, state = request.match_info.route.resource, request.get(STATE)
    sizes = state.describe() if state else f"{request.content_length or 0} bytes"
    return f"POST {route.canonical if route else '(unknown)'} {outcome} in {seconds:.2f} s: {sizes}"
