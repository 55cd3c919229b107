"""From a prompt to a stream of text, on rank 0."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec.structs import asdict

from spmd.engine.runner import RankReport, Runner
from spmd.engine.sampling import Draw, Sampler
from spmd.engine.sequence import CachedSequence
from spmd.engine.settings import SamplingSettings
from spmd.engine.worker import Cost
from spmd.io.errors import UserError
from spmd.io.text.stream import TextStream
from spmd.io.text.template import ChatTemplate
from spmd.io.text.tokenizer import Message, Tokenizer


class Piece(NamedTuple):
    """A generated token, the text that it completes, and rank 0's cost and paths for it."""

    token: int
    text: str
    cost: Cost
    paths: list[str]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the stop token, if one ended the answer
    prompt_token_ids: list[int]
    cached_tokens: int
    finish_reason: Literal["stop", "length"]
    prefill_tok_s: float
    decode_tok_s: float
    ranks: list[RankReport]  # over the decoding steps


class Generator:
    def __init__(self, runner: Runner) -> None:
        self.tokenizer = Tokenizer(runner.manifest.read_tokenizer())
        self._runner, self._text = runner, runner.manifest.header.text
        self._sequence = CachedSequence(runner)

    def chat_encoder(
        self, variables: Mapping[str, Any]
    ) -> Callable[[Sequence[Message]], list[int]]:
        if self._text.chat_template is None:
            raise UserError("this model has no chat template; use --raw to continue plain text")
        template = ChatTemplate(self._text.chat_template, {**self._text.named_tokens, **variables})
        return lambda messages: self.tokenizer.encode_chat(messages, template.render)

    def generate(
        self,
        prompt: list[int],
        settings: SamplingSettings,
        emit: Callable[[Piece], None],
        continues_text: bool = False,
    ) -> Completion:
        """What the cache holds of the prompt, such as a chat's earlier turns, is not run again."""
        self._check(prompt)
        runner, sampler = self._runner, self._sampler(settings)
        limit = min(settings.max_tokens or runner.context, runner.context - len(prompt))
        stream = TextStream(self.tokenizer, settings.stop, prompt if continues_text else ())
        stop_ids = () if settings.ignore_eos else self._text.stop_ids

        def draw(tokens: Sequence[int]) -> tuple[int, Cost]:
            position, before = len(self._sequence.tokens) + len(tokens), runner.worker.total
            (token,) = self._sequence.extend(tokens, [Draw(sampler, position, self.tokenizer.size)])
            return token, runner.worker.total.since(before)

        started, fresh = time.perf_counter(), self._sequence.rewind(prompt)
        token, cost = draw(fresh)
        prefilled = time.perf_counter()
        runner.report()
        pieces: list[Piece] = []
        while True:
            text = "" if token in stop_ids else stream.push(token)
            done = token in stop_ids or stream.stopped or len(pieces) + 1 == limit
            text += stream.finish() if done else ""
            pieces.append(Piece(token, text, cost, runner.worker.paths))
            emit(pieces[-1])
            if done:
                break
            token, cost = draw([token])

        return Completion(
            text="".join(piece.text for piece in pieces),
            token_ids=[piece.token for piece in pieces],
            prompt_token_ids=prompt,
            cached_tokens=len(prompt) - len(fresh),
            finish_reason="stop" if token in stop_ids or stream.stopped else "length",
            prefill_tok_s=len(fresh) / (prefilled - started),
            decode_tok_s=(len(pieces) - 1) / (time.perf_counter() - prefilled),
            ranks=runner.report(),
        )

    def check_length(self, text: str) -> None:
        """Refuses a text that is far too long, without the cost of tokenising all of it."""
        context = self._runner.context
        if len(text) > 16 * context and len(self.tokenizer.encode(text[: 16 * context])) > context:
            raise self._too_long(f"{len(text)} characters")

    def _check(self, prompt: list[int]) -> None:
        if not prompt:
            raise UserError("the prompt is empty")
        if len(prompt) >= self._runner.context:
            raise self._too_long(f"{len(prompt)} tokens")
        self._runner.check_tokens(prompt)

    def _too_long(self, length: str) -> UserError:
        context, most = self._runner.context, self._runner.manifest.spec.context
        fix = f"raise --context (up to {most})" if context < most else "split it"
        return UserError(
            f"the prompt has {length}, and the context of {context} tokens must hold it "
            f"and the answer; shorten it or {fix}"
        )

    def _sampler(self, settings: SamplingSettings) -> Sampler:
        defaults = asdict(self._text.sampling) | {"seed": secrets.randbits(63)}
        given = {name: getattr(settings, name) for name in defaults}
        return Sampler(**defaults | {name: v for name, v in given.items() if v is not None})
