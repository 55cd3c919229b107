"""Requests as plain data, from a line of a file or from a caller's arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from spmd.config import SamplingSettings, changed
from spmd.engine.engine import Engine
from spmd.engine.request import Request, RequestOptions
from spmd.errors import UserError
from spmd.text.tokenizer import Message


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A prompt is a user's message, unless it is raw."""

    prompt: str | None = None
    messages: Sequence[Message] | None = None
    system: str | None = None
    raw: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
    sampling: SamplingSettings = SamplingSettings()

    def changed(self, fields: Mapping[str, Any]) -> "GenerationRequest":
        """Returns a checked copy with some of its fields, or of its sampling's, replaced."""
        own = {k: v for k, v in fields.items() if k in vars(self) and k != "sampling"}
        rest = {k: v for k, v in fields.items() if k not in own}
        if isinstance(rest.get("stop"), str):
            rest["stop"] = [rest["stop"]]
        return replace(changed(self, own), sampling=changed(self.sampling, rest))

    def add_to(self, engine: Engine) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise UserError("give either a prompt or messages")
        if self.prompt == "":
            raise UserError("the prompt is empty")
        if self.raw and self.prompt:
            if self.system is not None or self.template_args:
                raise UserError("a raw prompt has no chat template, so no system or template_args")
            prompt = engine.prompts.encode(self.prompt)
            return engine.add(prompt, self.sampling, RequestOptions(is_raw=True))
        messages = (
            [{"role": "user", "content": self.prompt}] if self.prompt else self.messages or ()
        )
        if not all({"role", "content"} <= message.keys() for message in messages):
            raise UserError("each message needs a role and a content")
        if self.system is not None and messages and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        return engine.add(engine.prompts.encode_chat(messages, self.template_args), self.sampling)
