"""From what users write to token ids that the model has room for."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from spmd.engine.settings import SamplingSettings
from spmd.io.errors import TooLongError, UserError
from spmd.io.model_file import Manifest
from spmd.io.text.limits import check_text
from spmd.io.text.template import ChatTemplate
from spmd.io.text.tokenizer import Tokenizer


class Prompts:
    def __init__(self, manifest: Manifest, context: int) -> None:
        self.tokenizer = Tokenizer(manifest.read_tokenizer())
        self._spec, self._text, self._context = manifest.spec, manifest.header.text, context

    def encode(self, text: str) -> list[int]:
        self._check_text(text)
        return self.tokenizer.encode(text)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        if not messages:
            raise UserError("there are no messages")
        rendered = self.template.render(*self.tokenizer.hide([messages, variables]))
        self._check_text(rendered)
        return self.tokenizer.encode_chat(rendered)

    def check(self, prompt: list[int], settings: SamplingSettings) -> None:
        settings.check()
        if not prompt:
            raise UserError("the prompt is empty")
        if len(prompt) >= self._context:
            raise self._too_long(f"{len(prompt)} tokens")
        self._spec.check_tokens(prompt)
        if strays := [id for id in settings.logit_bias if not 0 <= id < self.tokenizer.size]:
            raise UserError(f"logit_bias names token {strays[0]}, which this model does not have")

    @cached_property
    def template(self) -> ChatTemplate:
        if self._text.chat_template is None:
            raise UserError("this model has no chat template; use --raw to continue plain text")
        return ChatTemplate(self._text.chat_template, self._text.named_tokens)

    def _check_text(self, text: str) -> None:
        """Refuses one that is far too long, without the cost of tokenising all of it."""
        check_text(text)
        most = 16 * self._context
        if len(text) > most and len(self.tokenizer.encode(text[:most])) > self._context:
            raise self._too_long(f"more than {self._context} tokens")

    def _too_long(self, length: str) -> UserError:
        context, most = self._context, self._spec.context
        fix = f"raise --context (up to {most})" if context < most else "split it"
        return TooLongError(
            f"the prompt has {length}, and the context of {context} tokens must hold it "
            f"and the answer; shorten it or {fix}"
        )
