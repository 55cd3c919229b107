"""One request as it grows: its tokens, its sampler and its text."""

import secrets
import time
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec.structs import asdict

from spmd.config import SamplingSettings
from spmd.engine.sequence import Sequence
from spmd.sampling.penalties import Penalties
from spmd.sampling.sampler import PromptTokenRequest, Sample, SampleRequest, SamplingParams
from spmd.text.spec import TextSpec
from spmd.text.stream import TextStream

if TYPE_CHECKING:
    from spmd.sampling.grammar import Grammar


class RequestOptions(NamedTuple):
    """A request's settings other than its sampling."""

    is_raw: bool = False  # whether the answer continues plain text, with no chat template
    grammar: "Grammar | None" = None
    markers: tuple[str, ...] = ()  # special tokens that are to show in the text
    is_streamed: bool = False  # whether a client reads each token as it comes
    group: Hashable = None  # requests of one group share one client's part of the batch
    cache_salt: bytes = b""
    collects_logprobs: bool = True  # into its completion; a TokenOutput always has its own
    first_scored: int = 1  # with `prompt_logprobs`, the prompt's tokens before this one get none


class TokenOutput(NamedTuple):
    """A generated token, and the text that it completes."""

    sample: Sample
    text: str
    is_stop: bool


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the stop token, if one ended the answer
    prompt_token_ids: list[int]
    cached_tokens: int
    drafted_tokens: int  # accepted draft tokens
    finish_reason: Literal["stop", "length"]
    prefill_tok_s: float
    decode_tok_s: float
    logprobs: list[dict[str, Any]] | None
    prompt_logprobs: list[dict[str, Any] | None] | None = None  # None for a token that has none


class Request(Sequence):
    def __init__(
        self,
        prompt: list[int],
        settings: SamplingSettings,
        limit: int,
        vocabulary: int,
        text: TextSpec,
        stream: TextStream,
        options: RequestOptions,
    ) -> None:
        super().__init__(list(prompt), options.group or object(), options.cache_salt)
        self.prompt, self.end, self.is_streamed = prompt, len(prompt) + limit, options.is_streamed
        self.completion: Completion | None = None
        self.error: str | None = None  # why it has ended without a completion
        self._added_at = self._first_at = time.perf_counter()
        self._drafted = 0
        self._settings, self._vocabulary = settings, vocabulary
        defaults = asdict(text.sampling) | {"seed": secrets.randbits(63)}
        self._suppressed = text.sampling.suppress_tokens
        del defaults["suppress_tokens"]  # which no request can change
        given = {name: getattr(settings, name) for name in defaults}
        chosen = defaults | {name: value for name, value in given.items() if value is not None}
        self._repetition_penalty = chosen.pop("repetition_penalty")
        chosen |= {"seed": chosen["seed"] % 2**64, "top_k": min(chosen["top_k"], vocabulary)}
        self._params = SamplingParams(**chosen)
        self._stream, self._grammar = stream, options.grammar
        self._stop_ids = {*settings.stop_token_ids, *(() if settings.ignore_eos else text.stop_ids)}
        self.texts: list[str] = []  # of each token so far
        self._collects_logprobs = options.collects_logprobs
        collects = options.collects_logprobs and settings.logprobs is not None
        self._logprobs: list[dict[str, Any]] | None = [] if collects else None

    @property
    def stop_string(self) -> str | None:
        return self._stream.stop_string

    @cached_property
    def _penalties(self) -> Penalties:
        """Built only when the request first runs, since many may be waiting."""
        return Penalties(self.prompt, self._settings, self._repetition_penalty, self._suppressed)

    def sample_request(self, draft: list[int]) -> SampleRequest:
        """Returns how to sample the token that follows its own tokens and then `draft`."""
        position, logprobs = len(self.tokens) + len(draft), self._settings.logprobs
        allowed = self._grammar.allowed(draft) if self._grammar else None
        adjustments = self._penalties.adjustments(draft, allowed)
        return SampleRequest(self._params, position, self._vocabulary, adjustments, logprobs)

    def prompt_requests(self, rows: range) -> list[SampleRequest]:
        """Returns the requests that score the prompt's token after each of these rows."""
        top = self._settings.prompt_logprobs or 0
        return [PromptTokenRequest.of(self.prompt[row + 1], self._vocabulary, top) for row in rows]

    @property
    def prompt_samples(self) -> list[Sample]:
        """The prompt logprobs so far. They are complete before the answer's first token."""
        return self.prompt_logprobs.samples if self.prompt_logprobs else []

    def accept(self, samples: list[Sample]) -> list[TokenOutput]:
        """Returns an output for each of a window's samples, up to the one that ends the answer."""
        now, outputs = time.perf_counter(), list[TokenOutput]()
        if not self.texts:
            self._first_at = now
        if self.end == len(self.prompt):
            self._complete([], False, now)
            return []
        for each in samples:
            is_stop = each.token in self._stop_ids
            text = "" if is_stop else self._stream.push(each.token)
            self._record(each)
            self._drafted += bool(outputs) or self.windows[0].is_ahead
            is_last = len(self.prompt) + len(self.texts) + 1 == self.end
            is_done = is_stop or self._stream.stopped or is_last
            self.texts.append(text + (self._stream.finish() if is_done else ""))
            outputs.append(TokenOutput(each, self.texts[-1], is_stop))
            if is_done:
                self._complete(outputs, is_stop or self._stream.stopped, now)
                break
        return outputs

    def _record(self, sample: Sample) -> None:
        self._penalties.accept(sample.token)
        if self._grammar:
            self._grammar.accept(sample.token)
        if self._logprobs is not None:
            self._logprobs.append(_entry(sample))

    def _complete(self, last: list[TokenOutput], has_stopped: bool, now: float) -> None:
        cached, prompt_logprobs = self.cached or 0, None
        if self._collects_logprobs and self.prompt_logprobs:
            unscored = [None] * (self.prompt_logprobs.first_row + 1)
            prompt_logprobs = [*unscored, *map(_entry, self.prompt_samples)]
        self.completion = Completion(
            text="".join(self.texts),
            token_ids=self.tokens[len(self.prompt) :] + [output.sample.token for output in last],
            prompt_token_ids=self.prompt,
            cached_tokens=cached,
            drafted_tokens=self._drafted,
            finish_reason="stop" if has_stopped else "length",
            prefill_tok_s=(len(self.prompt) - cached) / (self._first_at - self._added_at),
            decode_tok_s=max(len(self.texts) - 1, 0) / max(now - self._first_at, 1e-9),
            logprobs=self._logprobs,
            prompt_logprobs=prompt_logprobs,
        )


def _entry(sample: Sample) -> dict[str, Any]:
    top = [{"id": id, "logprob": logprob} for id, logprob in sample.top_logprobs]
    return {"id": sample.token, "logprob": sample.logprob, "top": top}
