"""A log line for each request, with its sizes and times. It has nothing that a client wrote."""

import logging
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from spmd.server.api import STATE

log = logging.getLogger(__name__)


@web.middleware
async def log_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Only POST is logged, since monitors and the chat page poll the rest."""
    started, outcome = time.perf_counter(), "dropped"
    try:
        response = await handler(request)
        outcome = str(response.status)
        return response
    finally:
        if request.method == "POST":
            route, state = request.match_info.route.resource, request.get(STATE)
            path, seconds = route.canonical if route else "(unknown)", time.perf_counter() - started
            sizes = state.describe() if state else f"{request.content_length or 0} bytes"
            log.info("POST %s %s in %.2f s: %s", path, outcome, seconds, sizes)
