"""The server's flags. Light to import, since `--help` is built from it."""

from dataclasses import dataclass, field
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.config import DEFAULT_BATCH, MAX_BATCH

MAX_BODY_BYTES = 4 << 20


@Parameter(name="*", group="Server")
@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs --api-key or --no-api-key."""
    port: Annotated[int, Parameter(validator=Number(gte=0, lte=65535))] = 8080
    """The port to listen on. 0 picks a free one."""
    api_key: Annotated[str | None, Parameter(env_var="SPMD_API_KEY")] = field(
        default=None, repr=False
    )
    """The key that clients must send. Prefer the variable, as others can see a command line."""
    no_api_key: bool = False
    """Let anyone who can reach the address use the model."""
    allow_origin: tuple[str, ...] = ()
    """A web origin whose pages may call the server, such as http://localhost:3000, or *."""
    served_model_name: str | None = None
    """The name in /v1/models and in responses. Default: that of the model's file or hub id."""
    batch: Annotated[int, Parameter(validator=Number(gte=1, lte=MAX_BATCH))] = DEFAULT_BATCH
    """The most sequences that are decoded at once."""
    queue: Annotated[int, Parameter(validator=Number(gte=0, lte=100_000))] = 256
    """How many more sequences may wait. Beyond that, a request gets status 429."""
    template_arg: tuple[str, ...] = ()
    """KEY=VALUE, as a default for chat_template_kwargs. May be repeated."""
