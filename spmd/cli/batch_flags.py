"""The flags of a job that answers a file of requests."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.config import DEFAULT_BATCH, MAX_BATCH
from spmd.errors import UserError


@Parameter(name="*", group="A file of requests")
@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    input: Path | None = None
    """A JSONL file of requests, each with a "prompt" or "messages". Flags give the defaults."""
    output: Path | None = None
    """The JSONL file for the results. Run the same command again to resume a stopped job."""
    batch: Annotated[int, Parameter(validator=Number(gte=1, lte=MAX_BATCH))] = DEFAULT_BATCH
    """The most requests that each replica runs at once."""
    replicas: str = "auto"
    """Copies of the model, each on its own ranks. auto makes several where that is faster."""
    part: str | None = None
    """I/N: answer every Nth request, as task I of a job array."""

    def check(self, has_prompt: bool) -> None:
        if bool(self.input) != bool(self.output):
            raise UserError("--input and --output go together")
        if self.input and has_prompt:
            raise UserError("give --input or a prompt, not both")
        if not self.input and (self.part or self.replica_count not in (None, 1)):
            raise UserError("--part and --replicas are for --input")

    @property
    def replica_count(self) -> int | None:
        if self.replicas.lower() == "auto":
            return None
        if not self.replicas.isdecimal() or not int(self.replicas[:9]) > 0:
            raise UserError(f"--replicas {self.replicas} is not auto or a number above zero")
        return int(self.replicas[:9])
