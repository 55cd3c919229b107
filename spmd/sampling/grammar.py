"""Constrained decoding: llguidance masks the tokens that would break a schema or a tool call."""

import json
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from spmd.errors import UserError
from spmd.sampling.enforceable import enforceable
from spmd.sampling.gemma_grammar import GemmaArguments
from spmd.sampling.lark import Lark, check_size, not_starting, one_of, without
from spmd.sampling.xml_grammar import XmlArguments
from spmd.text.dialects import (
    CHANNEL,
    CONSTRAIN,
    END,
    HARMONY_THINKING,
    MESSAGE,
    START,
    Thinking,
    ToolCallFormat,
)
from spmd.text.output_format import OutputFormat, Tool
from spmd.text.tokenizer import Tokenizer

STACK_BYTES = 256 << 20  # llguidance recurses through a schema; untouched pages cost no memory
JSON_OPENERS = "<tool_call>", "<|tool_call|>", "[TOOL_CALLS]"
BARE_CALL = r'/\s*\{\s*"name"\s*:\s*"/'  # up to the function's name


class Grammar:
    """The state of one sequence in a compiled grammar."""

    def __init__(self, start: LLMatcher, stop_ids: Sequence[int], stop_mask: bytes) -> None:
        """`start` is shared and never changed. `stop_mask` allows only the stop tokens."""
        self._start, self._stop_ids, self._stop_mask = start, stop_ids, stop_mask
        self.problem: str | None = None

    def copy(self) -> "Grammar":
        """Returns the same grammar in its initial state, for another sequence."""
        return Grammar(self._start, self._stop_ids, self._stop_mask)

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def allowed(self, draft: list[int]) -> bytes | None:
        """Returns the compressed bitmask of the tokens that may follow `draft`.

        Returns None if the draft itself breaks the grammar or contains a stop token.
        """
        matcher = self._matcher
        if any(token in self._stop_ids for token in draft):
            return None
        if draft:  # on a copy, since a draft that exceeds the parser's limits would break it
            matcher = matcher.deep_copy()
            if matcher.try_consume_tokens(draft) < len(draft):
                return None
        mask = matcher.compute_bitmask()
        return zlib.compress(self._stop_mask if matcher.is_error() else mask, 1)

    def accept(self, token: int) -> None:
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
        elif not self._matcher.is_accepting():
            self.problem = "the schema is too complex to follow; simplify it"


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        try:
            self._ll_tokenizer = LLTokenizer(tokenizer.json, tokenizer.size, list(stop_ids) or None)
        except ValueError as error:
            raise UserError(f"this tokenizer allows no schemas or logprobs: {error}") from None
        self._matcher = lru_cache(8)(self._compile)
        is_stop = np.isin(np.arange(tokenizer.size), stop_ids)
        self._stop_mask = np.packbits(is_stop, bitorder="little").tobytes()

    def token_bytes(self, token: int) -> bytes:
        return self._ll_tokenizer.decode_bytes([token])

    def start(self, output: OutputFormat) -> Grammar:
        if not self._stop_ids:
            raise UserError("this model has no stop token, so it cannot follow a schema")
        check_size([output.schema, *(tool.parameters for tool in output.tools)])
        output = _enforceable(output)
        if output.tools and output.dialect and (output.dialect.tags or output.dialect.quote):
            # As JSON first, so that llguidance refuses a bad schema before rules are made of it.
            lark = Lark((), self._special)
            self._matcher(lark.text(" | ".join(_json(lark, tool) for tool in output.tools)))
        return Grammar(self._matcher(self._lark(output)), self._stop_ids, self._stop_mask)

    def _compile(self, lark: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        threading.stack_size(STACK_BYTES)  # of the threads that start from here on
        with ThreadPoolExecutor(1) as pool:
            matcher = pool.submit(
                LLMatcher, self._ll_tokenizer, lark, log_level=0, limits=limits
            ).result()
        matcher.compute_bitmask()
        if matcher.is_error():
            raise UserError(f"the schema cannot be enforced: {matcher.get_error()[:300]}")
        return matcher

    def _lark(self, output: OutputFormat) -> str:
        thinking, dialect = output.thinking, output.dialect
        lark = Lark(output.markers, self._special)
        if thinking == HARMONY_THINKING:
            return lark.text(_harmony(lark, output))
        calls = _calls(lark, output, dialect) if dialect and output.tools else {}
        answers = [f"{lark.literal(opener)} {rest}" for opener, rest in calls.items()]
        if output.schema is not None and not output.must_call:
            answers.append(lark.json(output.schema, output.is_strict))
        elif dialect and not output.must_call:
            text = lark.terminal(_text(thinking, dialect, output.tools))
            answers.append(text)
            if dialect.opener and not dialect.has_bare_name:
                answers += [_bare_call(lark, tool) for tool in output.tools]
            answers += [f"{lark.ended_by(text, each)} {calls[each]}" for each in calls if each]
        answer = lark.rule(" | ".join(answers))
        if not thinking:
            return lark.text(answer)
        # What may follow each literal that ends the reasoning.
        endings = {thinking.closer: rf"/\n{{1,2}}/? {answer}"}
        if dialect and dialect.has_bare_name and calls:
            endings[dialect.opener] = calls[dialect.opener]
        thought = without(one_of(list(endings)))
        rest = " | ".join(f"{lark.ended_by(thought, each)} {endings[each]}" for each in endings)
        opener = lark.literal(thinking.opener)
        return lark.text(rest if thinking.is_open else f"{opener} ({rest}) | {answer}")

    def _special(self, marker: str) -> int | None:
        token = self._tokenizer.id_of(marker)
        return token if token is not None and self._ll_tokenizer.is_special_token(token) else None


def _enforceable(output: OutputFormat) -> OutputFormat:
    schema = output.schema and enforceable(output.schema, output.is_strict)
    tools = [t._replace(parameters=enforceable(t.parameters, t.is_strict)) for t in output.tools]
    return output._replace(schema=schema, tools=tools)


def _bare_call(lark: Lark, tool: Tool) -> str:
    """Returns the rule for a call in JSON that starts the answer without an opener."""
    name = json.dumps(f'{tool.name}"')
    start = lark.terminal(rf'{BARE_CALL} {name} /,\s{{0,16}}"arguments": ?/')
    return rf"{start} {_json(lark, tool)} /\s{{0,16}}\}}/"


def _calls(lark: Lark, output: OutputFormat, dialect: ToolCallFormat) -> dict[str, str]:
    """Returns each literal that may open the calls, with the rule for what follows it."""
    xml, choices = XmlArguments(lark, dialect.tags) if dialect.tags else None, []
    raw = GemmaArguments(lark, dialect.quote) if dialect.quote else xml
    for tool in output.tools:
        arguments = raw.rule(tool.parameters, tool.is_strict) if raw else _json(lark, tool)
        name = lark.literal(tool.name + dialect.middle)
        if dialect.is_numbered:
            name = f"{lark.literal(tool.name)} /:[0-9]{{1,6}}/ {lark.literal(dialect.middle)}"
        choices.append(f"{name} {arguments}")
    call = lark.rule(f"({' | '.join(choices)}) {lark.literal(dialect.tail)}")
    is_single = output.one_call or dialect.between is None
    more = "" if is_single else f"({lark.literal(f'{dialect.between}{dialect.head}')} {call})*"
    calls = lark.rule(f"{call} {more} {lark.literal(dialect.end)}")
    start = lark.literal((dialect.start + dialect.head).removeprefix(dialect.opener))
    # The parser takes a call in XML without its opener too.
    return ({dialect.head: calls} if xml else {}) | {dialect.opener: f"{start} {calls}"}


def _harmony(lark: Lark, output: OutputFormat) -> str:
    """Returns the rule for reasoning, a preamble if a call follows, and the answer or the call."""
    text = without(one_of(output.markers))

    def message(channel: str) -> str:
        header, following = f"{CHANNEL}{channel}{MESSAGE}", f"{END}{START}assistant"
        return f"({lark.literal(header)} {lark.ended_by(text, following)})?"

    content_types = (" json", f"{CONSTRAIN}json", f" {CONSTRAIN}json")
    json_follows = lark.rule(
        f"({' | '.join(map(lark.literal, content_types))})? {lark.literal(MESSAGE)}"
    )
    answers, channel = [], f"{CHANNEL}commentary"
    for tool in output.tools:
        to = f" to=functions.{tool.name}"
        header = f"({lark.literal(to + channel)} | {lark.literal(channel + to)})"
        answers.append(f"{header} {json_follows} {_json(lark, tool)}")
    answers = [f"{message('commentary')} ({' | '.join(answers)})"] if answers else []
    if not output.must_call:
        answer = f"{lark.literal(MESSAGE)} {lark.terminal(text)}"
        if output.schema is not None:
            answer = f"{json_follows} {lark.json(output.schema, output.is_strict)}"
        answers.append(f"{lark.literal(f'{CHANNEL}final')} {answer}")
    return f"{message('analysis')} ({' | '.join(answers)})"


def _text(thinking: Thinking | None, dialect: ToolCallFormat, tools: Sequence[Tool]) -> str:
    """Returns a terminal for text that `AnswerParser` takes for neither a call nor reasoning."""
    openers = [dialect.opener, dialect.head.split()[0]] if dialect.has_bare_name else JSON_OPENERS
    terms = ["/(?s:.+)/", without(one_of(openers))] if dialect.opener else ["/(?s:.+)/"]
    starts = ["{"] * (not dialect.opener) + ([thinking.opener] if thinking else [])
    if dialect.opener and tools:
        names = one_of([f'{tool.name}"' for tool in tools])
        terms.append(not_starting(f"{BARE_CALL} {names}"))
    return " & ".join(terms + [not_starting(rf"/\s*/ {json.dumps(each)}") for each in starts])


def _json(lark: Lark, tool: Tool) -> str:
    return lark.json({"type": "object", **tool.parameters}, tool.is_strict)
