"""Errors in OpenAI's shape."""

from typing import Any

from spmd.errors import UserError

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(UserError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"type": TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **fields}}
