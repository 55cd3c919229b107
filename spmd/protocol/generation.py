"""Our own form of a request and its answer, for batch lines, Python and the command line."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from msgspec.structs import asdict

from spmd.config import SamplingSettings, changed
from spmd.engine.engine import Engine
from spmd.engine.request import Completion, Request, RequestOptions, TokenOutput
from spmd.errors import UserError
from spmd.protocol import bodies
from spmd.protocol.completions import ResponseBuilder
from spmd.protocol.outputs import FinishInfo, RequestOutput
from spmd.protocol.request_parser import ParsedRequest, RequestParser
from spmd.text.answer_parser import AnswerParser
from spmd.text.dialects import THINK

type Json = dict[str, Any]

# These go into OpenAI's bodies as they are.
TEXT_FIELDS = ("n", "response_format")
CHAT_FIELDS: tuple[str, ...] = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")
CHAT_FIELDS += ("continue_final_message",)


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A prompt is a user's message, unless it is raw or a list of tokens."""

    prompt: str | list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    system: str | None = None
    raw: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
    sampling: SamplingSettings = SamplingSettings()
    n: int | None = None
    response_format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    suffix: str | None = None

    def changed(self, fields: Mapping[str, Any]) -> "GenerationRequest":
        """Returns a checked copy with some of its fields, or of its sampling's, replaced."""
        own = {k: v for k, v in fields.items() if k in vars(self) and k != "sampling"}
        rest = {k: v for k, v in fields.items() if k not in own}
        if isinstance(rest.get("stop"), str):
            rest["stop"] = [rest["stop"]]
        return replace(changed(self, own), sampling=self.sampling.changed(rest))

    def parse(self, parser: RequestParser) -> ParsedRequest:
        if (self.prompt is None) == (self.messages is None):
            raise UserError("give either a prompt or messages")
        if self.prompt is not None and not (self.prompt or self.suffix):
            raise UserError("the prompt is empty")
        if isinstance(self.prompt, list) or (self.raw and self.prompt is not None):
            return self._parse_text(parser)
        return self._parse_chat(parser)

    def _parse_text(self, parser: RequestParser) -> ParsedRequest:
        if self.system is not None or self.template_args:
            raise UserError("a raw prompt has no chat template, so no system or template_args")
        if unusable := self._given(*CHAT_FIELDS):
            raise UserError(f"a raw prompt has no chat template, so no {' or '.join(unusable)}")
        body = bodies.from_fields(self._given("prompt", "suffix", *TEXT_FIELDS), bodies.TextBody)
        return parser.parse_text(body, self.sampling)

    def _parse_chat(self, parser: RequestParser) -> ParsedRequest:
        turn: Json = {"role": "user", "content": self.prompt}
        messages = [turn] if self.messages is None else self.messages
        if not messages:
            raise UserError("there are no messages")
        for each in messages:
            if not (isinstance(each.get("role"), str) and each.keys() & {"content", "tool_calls"}):
                raise UserError("each message needs a role and a content")
        if self.suffix:
            raise UserError("a suffix needs a raw prompt")
        if self.system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self.system}, *messages]
        fields = self._given(*TEXT_FIELDS, *CHAT_FIELDS)
        # A template may have roles that OpenAI's API lacks, such as Llama's ipython.
        fields["messages"] = [each | {"role": "user"} for each in messages]
        fields["chat_template_kwargs"] = self.template_args
        body = bodies.from_fields(fields, bodies.ChatBody)
        body.messages = list(map(_own_message, body.messages, messages))
        parsed = parser.parse_chat(body, self.sampling)
        has_tools = self.tools and self.tool_choice != "none"
        if not has_tools and parsed.thinking and parsed.thinking.markers:
            # With no markers asked for, the engine writes a model's channels as <think> tags.
            return parsed._replace(markers=(), parser=partial(AnswerParser, THINK, None, {}))
        return parsed

    def _given(self, *names: str) -> Json:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def _own_message(checked: bodies.Message, given: Json) -> bodies.OwnMessage:
    known = asdict(checked) | {"role": given["role"]}
    extra = {key: value for key, value in given.items() if key not in known}
    return bodies.OwnMessage(**known, extra=extra)


@dataclass(frozen=True, kw_only=True)
class Answer(Completion):
    """A completion, with its `text` also taken apart as in OpenAI's messages."""

    finish_reason: Literal["stop", "length", "tool_calls"]  # type: ignore[assignment]
    content: str
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def message(self) -> Json:
        """The assistant's turn, to append to a chat."""
        parts = {"reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        given = {name: value for name, value in parts.items() if value}
        return {"role": "assistant", "content": self.content, **given}


class Generation:
    """A request's choices in the engine. It is the `group` of each of their `Request`s."""

    def __init__(self, engine: Engine, parsed: ParsedRequest, first_scored: int = 1) -> None:
        self._engine, self._parsed = engine, parsed
        options = RequestOptions(group=self, first_scored=first_scored)
        self.requests = add_choices(engine, parsed, options)
        self._tokens: dict[Request, list[TokenOutput]] = {each: [] for each in self.requests}

    @property
    def is_done(self) -> bool:
        """Whether every choice is complete, or one has failed."""
        requests = self.requests
        return all(each.completion for each in requests) or any(each.error for each in requests)

    def record(self, request: Request, tokens: list[TokenOutput]) -> None:
        """Keeps a step's tokens, which `response` needs if it is to have logprobs."""
        if self._parsed.token_bytes:
            self._tokens[request] += tokens

    def cancel(self) -> None:
        for request in self.requests:
            self._engine.cancel(request)

    def response(self, model: str) -> Json:
        """Returns OpenAI's response once it is done, or raises UserError if a choice failed."""
        outputs = {}
        for n, (request, done) in enumerate(zip(self.requests, self._completions(), strict=True)):
            finish = FinishInfo.of(request)
            text, tokens = bytearray(done.text.encode()), self._tokens[request]
            outputs[n] = RequestOutput(text, tokens, finish, request.prompt_samples)
        return ResponseBuilder(self._parsed, model).response(outputs)

    def answers(self) -> list[Answer]:
        """Returns each choice's answer once it is done, or raises UserError if one failed."""
        answers = []
        for done, choice in zip(self._completions(), self.response("")["choices"], strict=True):
            message = choice.get("message", {"content": done.text})
            answers.append(
                Answer(
                    **vars(done) | {"finish_reason": choice["finish_reason"]},
                    content=message["content"] or "",
                    reasoning_content=message.get("reasoning_content"),
                    tool_calls=message.get("tool_calls"),
                )
            )
        return answers

    def _completions(self) -> list[Completion]:
        if error := next((each.error for each in self.requests if each.error), None):
            self.cancel()
            raise UserError(error)
        return [each.completion for each in self.requests if each.completion]


def add_choices(engine: Engine, parsed: ParsedRequest, options: RequestOptions) -> list[Request]:
    """Adds a request's choices to the engine, with those options that the request does not set."""
    salt = parsed.body.cache_namespace
    options = options._replace(is_raw=not parsed.parser, markers=parsed.markers, cache_salt=salt)
    return [
        engine.add(each.prompt, each.sampling, options._replace(grammar=each.grammar))
        for each in parsed.choices
    ]


def parser_for(engine: Engine, sampling: SamplingSettings = SamplingSettings()) -> RequestParser:
    """Returns a parser for the engine's model. `sampling` has the defaults of OpenAI's bodies."""
    return RequestParser(engine.prompts, engine.runner.manifest.header.text, sampling, {})
