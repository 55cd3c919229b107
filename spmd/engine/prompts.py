"""Tokenising prompts and chats, and refusing those that do not fit the context."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from spmd.config import SamplingSettings
from spmd.errors import TooLongError, UserError
from spmd.io.model_file import Manifest
from spmd.text.dialects import Thinking, find_thinking
from spmd.text.limits import check_text
from spmd.text.stream import without_reasoning
from spmd.text.template import ChatTemplate
from spmd.text.tokenizer import Tokenizer

SLICE_CHARACTERS = 1 << 16  # a tokenizer takes about 100 bytes for each
CUT_TOKENS = 16  # more than cutting a text in two can add


class Prompts:
    def __init__(self, manifest: Manifest, context: int, chat_template: str | None = None) -> None:
        self.tokenizer = Tokenizer(manifest.read_tokenizer())
        self._spec, self._text, self.context = manifest.spec, manifest.header.text, context
        self.chat_template = chat_template or self._text.chat_template

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        self._check_text(text)
        return self.tokenizer.encode(text, add_bos)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        if not messages:
            raise UserError("there are no messages")
        if (tags := self.thinking([])) and tags.markers:  # its template knows no `<think>`
            messages = list(map(_answer_alone, messages))
        rendered = self.template.render(*self.tokenizer.hide([messages, variables]))
        self._check_text(rendered)
        return self.tokenizer.encode_chat(rendered)

    def check(self, prompt: list[int], settings: SamplingSettings) -> None:
        settings.check()
        if not prompt:
            raise UserError("the prompt is empty")
        if len(prompt) >= self.context:
            raise self._too_long(f"{len(prompt)} tokens")
        self._spec.check_tokens(prompt)
        for name in ("logit_bias", "stop_token_ids"):
            if unknown := [
                id for id in getattr(settings, name) if not 0 <= id < self.tokenizer.size
            ]:
                raise UserError(f"{name} names token {unknown[0]}, which this model does not have")

    def thinking(self, prompt: list[int]) -> Thinking | None:
        """Returns how the answer to a chat prompt would mark its reasoning, if it can have any."""
        ending = self.tokenizer.decode(prompt[-32:], keeps_special=True)
        return find_thinking(self.chat_template or "", ending)

    def reasoning_start(self, prompt: list[int]) -> int | None:
        """Returns the position of the first token that opens reasoning, if there is one."""
        tags = find_thinking(self.chat_template or "", "")
        opener = self.tokenizer.id_of(tags.opener) if tags else None
        return prompt.index(opener) if opener is not None and opener in prompt else None

    @cached_property
    def template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise UserError(
                "this model has no chat template; use --raw to continue plain text, "
                "or give one with --chat-template"
            )
        return ChatTemplate(self.chat_template, self._text.named_tokens)

    def _check_text(self, text: str) -> None:
        """Refuses a text that is far too long, without the cost of tokenising all of it."""
        check_text(text)
        if len(text) > 8 * self.context:
            starts = range(0, len(text), SLICE_CHARACTERS)
            slices = (text[start : start + SLICE_CHARACTERS] for start in starts)
            counts = accumulate(len(self.tokenizer.encode(each)) - CUT_TOKENS for each in slices)
            if any(count > self.context for count in counts):
                raise self._too_long(f"more than {self.context} tokens")

    def _too_long(self, length: str) -> UserError:
        context, limit = self.context, self._spec.context
        fix = f"raise --context (up to {limit})" if context < limit else "split it"
        # LiteLLM and LangChain know an overflow by these words, OpenAI's and Anthropic's.
        return TooLongError(
            f"the prompt has {length}, and this model's maximum context length is {context} "
            f"tokens, with the answer. The prompt is too long; shorten it or {fix}"
        )


def _answer_alone(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    if message.get("role") == "assistant" and isinstance(content, str):
        return {**message, "content": without_reasoning(content)}
    return message
