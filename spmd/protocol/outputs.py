"""What the engine has generated for a choice."""

from dataclasses import dataclass, field
from typing import NamedTuple

from spmd.engine.request import TokenOutput
from spmd.sampling.sampler import Sample


class FinishInfo(NamedTuple):
    reason: str
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass
class RequestOutput:
    """What one choice has generated since its output was last taken."""

    text: bytearray = field(default_factory=bytearray)  # UTF-8, which grows in place
    tokens: list[TokenOutput] = field(default_factory=list)  # only if logprobs are wanted
    finish: FinishInfo | None = None
    prompt_logprobs: list[Sample] = field(default_factory=list)  # from the prompt's second token on
