"""Parses a request's body into prompts and sampling settings for the engine.

This can be slow, so it runs in worker threads. It makes no MPI calls.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from spmd.config import SamplingSettings
from spmd.engine.prompts import Prompts
from spmd.errors import TooLongError, UserError
from spmd.protocol import bodies
from spmd.protocol.errors import ApiError
from spmd.protocol.limits import MAX_BIASES, MAX_CHOICES, MAX_ECHOED, MAX_LOGPROBS
from spmd.protocol.messages import for_template, render_leniently, template_message, template_tool
from spmd.text.answer_parser import AnswerParser
from spmd.text.dialects import GENERIC, Thinking, find_dialect
from spmd.text.infill import find_infill
from spmd.text.output_format import OutputFormat, Tool
from spmd.text.spec import TextSpec

if TYPE_CHECKING:
    from spmd.sampling.grammar import Grammar, GrammarCompiler

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


class ChoiceRequest(NamedTuple):
    prompt: list[int]
    sampling: SamplingSettings
    grammar: "Grammar | None"
    echo: str = ""

    def check_grammar(self) -> None:
        """Raises if its grammar could not be followed to the end."""
        if self.grammar and self.grammar.problem:
            raise ApiError(self.grammar.problem)


class ParsedRequest(NamedTuple):
    body: bodies.Body
    choices: list[ChoiceRequest]
    token_bytes: Callable[[int], bytes] | None  # if logprobs are wanted
    parser: Callable[[], AnswerParser] | None = None  # for a chat
    markers: tuple[str, ...] = ()  # special tokens that the parser needs to see
    thinking: Thinking | None = None


class RequestParser:
    def __init__(
        self,
        prompts: Prompts,
        text: TextSpec,
        sampling: SamplingSettings,
        kwargs: Mapping[str, Any],
    ) -> None:
        self._prompts, self._text, self._sampling, self._kwargs = prompts, text, sampling, kwargs
        self._template = prompts.chat_template or ""
        self._dialect = find_dialect(self._template)

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from spmd.sampling.grammar import GrammarCompiler  # slow to import

        return GrammarCompiler(self._prompts.tokenizer, self._text.stop_ids)

    def text(self, data: bytes) -> ParsedRequest:
        """Parses a body of /v1/completions."""
        return self.parse_text(bodies.read_body(data, bodies.TextBody))

    def chat(self, data: bytes) -> ParsedRequest:
        """Parses a body of /v1/chat/completions."""
        return self.parse_chat(bodies.read_body(data, bodies.ChatBody))

    def parse_text(
        self, body: bodies.TextBody, settings: SamplingSettings | None = None
    ) -> ParsedRequest:
        """`settings`, if given, stand in for the body's sampling fields and the defaults."""
        prompts = self._prompts
        given: list[Any] = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        given = [given] if all(isinstance(each, int) for each in given) else given
        if any(isinstance(each, int) for each in given):
            raise ApiError("prompt mixes tokens with other things", "prompt")
        if len(given) * body.n > MAX_CHOICES:
            raise ApiError(f"a request may have {MAX_CHOICES} choices: prompts times n", "prompt")
        default = replace(
            self._sampling, max_tokens=self._sampling.max_tokens or DEFAULT_COMPLETION_TOKENS
        )
        sampling, choices = (
            settings or self._limited_sampling(body, default, body.logprobs, len(given) * body.n),
            [],
        )
        for each in given:
            ids, own_sampling = self._encode_text(body, each, sampling)
            variants = self._choices(body, ids, own_sampling, _output_format(body))
            echo = each if isinstance(each, str) else prompts.tokenizer.decode(ids)
            choices += [choice._replace(echo=echo if body.echo else "") for choice in variants]
        if sum(len(choice.echo) for choice in choices) > MAX_ECHOED:
            raise ApiError(f"a request may echo {MAX_ECHOED} characters in all choices", "echo")
        return ParsedRequest(body, choices, None if settings else self._token_bytes(choices))

    def parse_chat(
        self, body: bodies.ChatBody, settings: SamplingSettings | None = None
    ) -> ParsedRequest:
        """`settings`, if given, stand in for the body's sampling fields and the defaults."""
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        top = (body.top_logprobs or 0) if body.logprobs else None
        sampling, functions = (
            settings or self._limited_sampling(body, self._sampling, top, body.n),
            self._offered_functions(body),
        )
        ids = self._encode_chat(body, functions)
        thinking = self._prompts.thinking(ids)
        dialect, choice = (self._dialect or GENERIC) if functions else None, body.tool_choice
        named = choice.function.name if isinstance(choice, bodies.Tool) else None
        offered = list(map(_tool, functions))
        allowed = [each for each in offered if named in (None, each.name)]
        must_call = choice not in ("auto", "none")
        one_call = bool(named) or not body.parallel_tool_calls
        output = _output_format(body)._replace(
            thinking=thinking,
            dialect=dialect,
            tools=allowed,
            must_call=must_call,
            one_call=one_call,
        )
        if body.continue_final_message and (must_call or output.schema is not None):
            message = "a message that is continued cannot follow a schema, or be made a call"
            raise ApiError(message, "continue_final_message")
        parser = partial(AnswerParser, thinking, dialect, {t.name: t.parameters for t in offered})
        choices = self._choices(body, ids, sampling, output)
        token_bytes = None if settings else self._token_bytes(choices)
        return ParsedRequest(body, choices, token_bytes, parser, output.markers, thinking)

    def count_tokens(self, body: bodies.ChatBody) -> int:
        return len(self._encode_chat(body, self._offered_functions(body)))

    def _encode_text(
        self, body: bodies.TextBody, prompt: str | list[int], sampling: SamplingSettings
    ) -> tuple[list[int], SamplingSettings]:
        """Returns the tokens, and settings that stop where the text before a `suffix` ends."""
        if not body.suffix:
            return self._prompts.encode(prompt) if isinstance(prompt, str) else prompt, sampling
        if not (infill := find_infill(self._prompts.tokenizer)):
            message = "suffix is not supported: this model has no fill-in-the-middle tokens"
            raise ApiError(message, "suffix", code="unsupported_parameter")
        if body.echo or not isinstance(prompt, str):
            raise ApiError("suffix needs a prompt of text, and no echo", "suffix")
        ends = () if sampling.ignore_eos else infill.stop_ids
        sampling = replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *ends))
        return self._prompts.encode(infill.prompt(prompt, body.suffix)), sampling

    def _encode_chat(self, body: bodies.ChatBody, functions: list[bodies.Function]) -> list[int]:
        tools = list(map(template_tool, functions))
        messages = list(map(template_message, body.messages))
        messages = for_template(self._template, messages, tools, self._prompts.tokenizer)
        given = body.chat_template_kwargs | _ending(body)
        given |= {"tools": tools} if tools and self._dialect else {}

        def encode(effort: str | None) -> list[int]:
            variables = {**self._kwargs, **self._effort(effort), **given}
            return render_leniently(
                partial(self._prompts.encode_chat, variables=variables), messages
            )

        refusals = []
        for effort in _nearest_efforts(body.reasoning_effort):
            try:
                return encode(effort)
            except TooLongError:
                raise
            except UserError as error:  # a template may refuse the levels that its model lacks
                refusals.append(error)
        raise refusals[0]

    def _limited_sampling(
        self, body: bodies.Body, defaults: SamplingSettings, logprobs: int | None, choices: int
    ) -> SamplingSettings:
        """Returns the sampling settings, within the limits on a request's biases and logprobs."""
        if choices * len(body.logit_bias or ()) > MAX_BIASES:
            raise ApiError(f"a request may have {MAX_BIASES} biases in all choices", "logit_bias")
        if logprobs is None:
            return _sampling(body, defaults, logprobs)
        longest = MAX_LOGPROBS // (choices * (1 + max(logprobs, 0))) or 1
        defaults = replace(defaults, max_tokens=min(defaults.max_tokens or longest, longest))
        sampling = _sampling(body, defaults, logprobs)
        if min(sampling.max_tokens or 0, self._prompts.context) > longest:
            message = f"a request may have {MAX_LOGPROBS} logprobs in all; give a max_tokens of"
            raise ApiError(f"{message} {longest} or less, or lower n", "max_tokens")
        return sampling

    def _effort(self, effort: str | None) -> dict[str, Any]:
        """Returns the template's variables for it. Many templates have only a switch."""
        if effort is None:
            return {}
        if effort == "none" and "enable_thinking" in self._template:
            return {"enable_thinking": False}
        return {"enable_thinking": effort != "none", "reasoning_effort": effort}

    def _offered_functions(self, body: bodies.ChatBody) -> list[bodies.Function]:
        """Returns the tools that the model is told of."""
        functions, choice = [tool.function for tool in body.tools], body.tool_choice
        names = [each.name for each in functions]
        if isinstance(choice, bodies.Tool) and (name := choice.function.name) not in names:
            raise ApiError(f"tool_choice names {name}, which is not in tools", "tool_choice")
        if choice == "required" and not functions:
            raise ApiError("tool_choice is required, and there are no tools", "tool_choice")
        return [] if choice == "none" else functions

    def _choices(
        self, body: bodies.Body, prompt: list[int], sampling: SamplingSettings, output: OutputFormat
    ) -> list[ChoiceRequest]:
        """Returns a prompt's `n` choices, each with its own seed and grammar state."""
        self._prompts.check(prompt, sampling)
        is_strict = any(
            output.must_call or output.one_call or tool.is_strict for tool in output.tools
        )
        is_constrained = is_strict or output.schema is not None
        if is_constrained and sampling.ignore_eos:
            raise ApiError(
                "an answer with a schema must end, so it cannot ignore_eos", "ignore_eos"
            )
        # A model that was not trained to call tools cannot be trusted with the format.
        is_constrained |= bool(output.tools) and not (self._dialect or sampling.ignore_eos)
        grammar = self._grammars.start(output) if is_constrained else None
        seeds = [None if sampling.seed is None else sampling.seed + n for n in range(body.n)]
        return [
            ChoiceRequest(prompt, replace(sampling, seed=seed), grammar and grammar.copy())
            for seed in seeds
        ]

    def _token_bytes(self, choices: list[ChoiceRequest]) -> Callable[[int], bytes] | None:
        """Returns how to name tokens if logprobs are wanted. It refuses too many for prompts."""
        sampling = choices[0].sampling
        if (top := sampling.prompt_logprobs) is None:
            return None if sampling.logprobs is None else self._grammars.token_bytes
        if (1 + top) * sum(len(each.prompt) for each in choices) > MAX_LOGPROBS:
            raise ApiError(f"a request may have {MAX_LOGPROBS} logprobs for its prompts", "prompt")
        return self._grammars.token_bytes


def _sampling(
    body: bodies.Body, defaults: SamplingSettings, logprobs: int | None
) -> SamplingSettings:
    fields = body.given()
    if body.max_completion_tokens is not None:
        fields["max_tokens"] = body.max_completion_tokens
    if body.repetition_penalty is None:
        fields["repetition_penalty"] = body.repeat_penalty
    if isinstance(body.stop, str):
        fields["stop"] = [body.stop]
    # Clients of llama-server and vLLM send -1 for none. OpenAI allows a top_p of 0.
    for name, given, meant in (("max_tokens", -1, None), ("seed", -1, None), ("top_k", -1, 0)):
        fields[name] = meant if fields[name] == given else fields[name]
    fields["top_p"] = 1e-9 if body.top_p == 0 else body.top_p
    echoes = isinstance(body, bodies.TextBody) and body.echo and logprobs is not None
    if echoes and body.prompt_logprobs not in (None, logprobs):
        raise ApiError("with echo, prompt_logprobs must equal logprobs", "prompt_logprobs")
    fields["prompt_logprobs"] = logprobs if echoes else body.prompt_logprobs
    defaults = replace(defaults, logprobs=None, prompt_logprobs=None)
    return defaults.changed(fields | {"logprobs": logprobs})


def _ending(body: bodies.ChatBody) -> dict[str, bool]:
    """Returns the template's variables that say how the prompt ends."""
    if body.continue_final_message:
        if body.add_generation_prompt or body.messages[-1].tool_calls:
            message = "continue_final_message needs a last message without tool_calls"
            raise ApiError(f"{message}, and no add_generation_prompt", "continue_final_message")
        return {"continue_final_message": True}
    return {"add_generation_prompt": False} if body.add_generation_prompt is False else {}


def _nearest_efforts(effort: str | None) -> Sequence[str | None]:
    """Returns this level and then the others, the nearest first, and of two the higher."""
    if effort not in EFFORTS:
        return [effort]
    own = EFFORTS.index(effort)
    return sorted(EFFORTS, key=lambda each: abs(EFFORTS.index(each) - own - 0.25))


def _output_format(body: bodies.Body) -> OutputFormat:
    if not (wanted := body.response_format) or wanted.type == "text":
        return OutputFormat()
    schema = wanted.json_schema.schema if wanted.json_schema else wanted.schema
    if schema is None and wanted.type == "json_schema":
        raise ApiError("response_format needs a json_schema", "response_format")
    is_strict = not wanted.json_schema or wanted.json_schema.strict is not False
    return OutputFormat(
        schema={"type": "object"} if schema is None else schema, is_strict=is_strict
    )


def _tool(function: bodies.Function) -> Tool:
    schema = function.parameters or {"properties": {}}
    # Unless its schema says otherwise, a function takes no arguments but those that it lists.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return Tool(function.name, closed | schema, bool(function.strict))
