"""One request as it grows: its tokens, its sampler and its text."""

import secrets
import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import asdict

from spmd.engine.sampling import Adjustments, Draw, Drawn, Sampler
from spmd.engine.settings import SamplingSettings
from spmd.generation.scheduler import Sequence
from spmd.io.spec import TextSpec
from spmd.io.text.stream import TextStream

if TYPE_CHECKING:
    from spmd.generation.grammar import Grammar


class Piece(NamedTuple):
    """A generated token, and the text that it completes."""

    token: int
    text: str
    is_stop: bool
    logprob: float | None
    likeliest: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the stop token, if one ended the answer
    prompt_token_ids: list[int]
    cached_tokens: int
    drafted_tokens: int  # that were guessed, and so took no step of their own
    finish_reason: Literal["stop", "length"]
    prefill_tok_s: float
    decode_tok_s: float
    logprobs: list[dict[str, Any]] | None


class Request(Sequence):
    def __init__(
        self,
        prompt: list[int],
        settings: SamplingSettings,
        limit: int,
        vocabulary: int,
        text: TextSpec,
        stream: TextStream,
        grammar: "Grammar | None",
    ) -> None:
        super().__init__(list(prompt))
        self.prompt, self.end = prompt, len(prompt) + limit
        self.completion: Completion | None = None
        self._added_at = self._first_at = time.perf_counter()
        self._drafted = 0
        self._settings, self._vocabulary = settings, vocabulary
        defaults = asdict(text.sampling) | {"seed": secrets.randbits(63)}
        given = {name: getattr(settings, name) for name in defaults}
        self._sampler = Sampler(**defaults | {k: v for k, v in given.items() if v is not None})
        self._stream, self._grammar = stream, grammar
        self._stop_ids = () if settings.ignore_eos else text.stop_ids
        self._drawn: list[Drawn] = []
        self.texts: list[str] = []  # of each token so far
        self._counts: Counter[int] = Counter()  # of the answer's tokens
        self._prompt_ids = set(prompt if settings.repetition_penalty != 1 else ())

    def draw(self, draft: list[int]) -> Draw:
        """The question of what follows its tokens and then `draft`."""
        position, logprobs = len(self.tokens) + len(draft), self._settings.logprobs
        return Draw(self._sampler, position, self._vocabulary, self._adjustments(draft), logprobs)

    def accept(self, drawn: list[Drawn]) -> list[Piece]:
        """Takes tokens until the answer ends."""
        now, pieces = time.perf_counter(), list[Piece]()
        if not self._drawn:
            self._first_at = now
        for each in drawn:
            text = "" if each.token in self._stop_ids else self._stream.push(each.token)
            self._drawn.append(each)
            if self._grammar:
                self._grammar.accept(each.token)
            self._counts[each.token] += 1
            self._drafted += bool(pieces)
            has_stopped = each.token in self._stop_ids or self._stream.stopped
            is_done = has_stopped or len(self.prompt) + len(self._drawn) == self.end
            self.texts.append(text + (self._stream.finish() if is_done else ""))
            pieces.append(
                Piece(each.token, self.texts[-1], each.token in self._stop_ids, *each[1:])
            )
            if is_done:
                self._complete(has_stopped or self._stream.stopped, now)
                break
        return pieces

    def _adjustments(self, draft: list[int]) -> Adjustments | None:
        settings, shifts = self._settings, Counter(self._settings.logit_bias)
        presence, frequency = settings.presence_penalty, settings.frequency_penalty
        if not (shifts or presence or frequency or self._prompt_ids or self._grammar):
            return None
        counts = self._counts + Counter(draft)
        if presence or frequency:
            shifts.subtract({token: presence + frequency * n for token, n in counts.items()})
        seen = self._prompt_ids and self._prompt_ids.union(counts)
        return Adjustments(
            np.fromiter(seen, np.int32),
            settings.repetition_penalty,
            np.fromiter(shifts, np.int32),
            np.fromiter(shifts.values(), np.float32),
            self._grammar.allowed(draft) if self._grammar else None,
        )

    def _complete(self, has_stopped: bool, now: float) -> None:
        cached, logprobs = self.cached or 0, None
        if self._settings.logprobs is not None:
            logprobs = [
                {"id": token, "logprob": own, "top": [{"id": n, "logprob": p} for n, p in top]}
                for token, own, top in self._drawn
            ]
        self.completion = Completion(
            text="".join(self.texts),
            token_ids=[each.token for each in self._drawn],
            prompt_token_ids=self.prompt,
            cached_tokens=cached,
            drafted_tokens=self._drafted,
            finish_reason="stop" if has_stopped else "length",
            prefill_tok_s=(len(self.prompt) - cached) / (self._first_at - self._added_at),
            decode_tok_s=(len(self._drawn) - 1) / max(now - self._first_at, 1e-9),
            logprobs=logprobs,
        )
