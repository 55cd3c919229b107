"""What the engine has generated for a choice."""

from dataclasses import dataclass, field
from typing import NamedTuple

from spmd.engine.request import Request, TokenOutput
from spmd.sampling.sampler import Sample


class FinishInfo(NamedTuple):
    reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    stop_string: str | None

    @classmethod
    def of(cls, request: Request) -> "FinishInfo | None":
        if not (done := request.completion):
            return None
        counts = len(done.prompt_token_ids), done.cached_tokens, len(done.token_ids)
        return cls(done.finish_reason, *counts, request.stop_string)


@dataclass
class RequestOutput:
    """What one choice has generated since its output was last taken."""

    text: bytearray = field(default_factory=bytearray)  # UTF-8, which grows in place
    tokens: list[TokenOutput] = field(default_factory=list)  # only if logprobs are wanted
    finish: FinishInfo | None = None
    prompt_logprobs: list[Sample] = field(default_factory=list)  # from the prompt's second token on
