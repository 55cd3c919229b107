"""Access control: the address to listen on, the API key, CORS and the Host header."""

import hmac
import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import web

from spmd.errors import UserError
from spmd.protocol.errors import ApiError
from spmd.server.settings import ServerSettings

PUBLIC_PATHS = {"/", "/page.js", "/page.css", "/health", "/v1/health"}


def listen(settings: ServerSettings) -> socket.socket:
    """Returns a listening socket. An address other than loopback needs a key or --no-api-key."""
    key, where = settings.api_key, f"{settings.host}:{settings.port}"
    if key is not None and not (key.strip() and key.isascii()):
        raise UserError("the API key is empty, or is not ASCII")
    try:
        (family, *_, address), *_ = sorted(
            socket.getaddrinfo(settings.host.strip("[]") or "0.0.0.0", settings.port)
        )
        if not (ipaddress.ip_address(address[0]).is_loopback or key or settings.no_api_key):
            raise UserError(
                f"other machines could reach {where}; set SPMD_API_KEY, or give --no-api-key"
            )
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {where}: {cause}; give another --host or --port"
        ) from None


class Guard:
    def __init__(self, settings: ServerSettings) -> None:
        self._key = settings.api_key and settings.api_key.strip().encode()
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origin}
        self._checks_host = not (self._key or settings.no_api_key)
        self._names = {"localhost", settings.host.lower()}

    def check(self, request: web.Request) -> None:
        origin, host = request.headers.get("Origin", "").lower(), request.host.lower()
        if origin and not self._allows(origin) and origin.partition("://")[2] != host:
            raise ApiError("pages of that origin may not call; see --allow-origin", status=403)
        # DNS rebinding: a page can point its own name at 127.0.0.1, and so pass as our origin.
        if self._checks_host and not self._is_own_host(host):
            raise ApiError("to be called by that host name, the server needs a key", status=403)
        if self._key and request.path not in PUBLIC_PATHS and request.method != "OPTIONS":
            bearer = request.headers.get("Authorization", "").partition(" ")[2]
            given = bearer, request.headers.get("X-Api-Key", "")  # as OpenAI's, and as Anthropic's
            keys = (each.strip().encode(errors="replace") for each in given)
            if not any(hmac.compare_digest(key, self._key) for key in keys):
                raise ApiError("the API key is wrong or missing", None, 401, "invalid_api_key")

    def headers(self, request: web.Request) -> Mapping[str, str]:
        headers = {
            "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            "Vary": "Origin",
        }
        origin = request.headers.get("Origin", "").lower()
        if origin and self._allows(origin):
            headers["Access-Control-Allow-Origin"] = origin if origin in self._origins else "*"
            headers["Access-Control-Allow-Headers"] = "*, Authorization"
        return headers

    def _allows(self, origin: str) -> bool:
        return bool({origin, "*"} & self._origins)

    def _is_own_host(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name in self._names or name.endswith(".localhost")
