"""Constrained decoding: llguidance masks the tokens that would break a schema or a tool call."""

import json
import re
import threading
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from spmd.errors import UserError
from spmd.text.dialects import CALL_MARKERS, Thinking, ToolCallFormat
from spmd.text.tokenizer import Tokenizer

Schema = Mapping[str, Any]
# If white space is left free, a small model may never stop writing it.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses through a schema, and its time is quadratic in the number of properties.
MAX_OBJECTS, MAX_PATTERN_LENGTH = 2000, 1000
STACK_BYTES = 256 << 20  # for that recursion; pages that are not touched cost no memory
ANY_TEXT = r"(.|\n)*"


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool  # if not, keywords that cannot be enforced are ignored


class OutputFormat(NamedTuple):
    """What the model may write: optional reasoning, and then text or tool calls."""

    thinking: Thinking | None = None
    schema: Schema | None = None  # of the text
    dialect: ToolCallFormat | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    one_call: bool = False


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
        _check_size([output.schema, *(tool.parameters for tool in output.tools)])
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
        """Returns the grammar in llguidance's Lark syntax."""
        alternatives, rules = ["calls"] * bool(output.tools), []
        if output.dialect and output.tools:
            rules += self._call_rules(output, output.dialect)
        if output.schema is not None and not output.must_call:
            alternatives.append("content")
            rules.append(f"content: {_json(output.schema, is_strict=True)}")
        elif output.dialect and not output.must_call:
            alternatives.append("TEXT calls?" if self._special(output.dialect.opener) else "TEXT")
            rules.append(f"TEXT: /(.|\\n)+/ & ~/{self._not_text(output, output.dialect)}/")
        start = f"({' | '.join(alternatives)})"
        if thinking := output.thinking:
            opener, closer = (self._literal(each, thinking[:2]) for each in thinking[:2])
            if self._special(thinking.closer):
                text = f"/{ANY_TEXT}/ & ~/{ANY_TEXT}{_escape(thinking.closer)}{ANY_TEXT}/"
                rules += [f"thought: THOUGHT {closer}", f"THOUGHT: {text}"]
            else:
                rules.append(f"thought[lazy]: /{ANY_TEXT}/ {closer}")
            thought = r"thought /\n{1,2}/?"
            start = f"{thought} {start}" if thinking.is_open else f"({opener} {thought})? {start}"
        return "\n".join([f"start: {start}", *rules])

    def _not_text(self, output: OutputFormat, dialect: ToolCallFormat) -> str:
        """Returns a regex for text that `AnswerParser` would take for a call or for reasoning."""
        calls = "<\\|?tool_call\\|?>|\\[TOOL_CALLS\\]"
        pattern = f"{ANY_TEXT}({calls})" if dialect.opener else r"\s*\{"
        thought = rf"|\s*{_escape(output.thinking.opener)}" if output.thinking else ""
        return f"({pattern}{thought}){ANY_TEXT}"

    def _call_rules(self, output: OutputFormat, dialect: ToolCallFormat) -> list[str]:
        def literal(text: str) -> str:
            return self._literal(text, CALL_MARKERS)

        is_single = output.one_call or dialect.between is None
        more = "" if is_single else f"({literal(dialect.between or '')} call)*"
        choices = " | ".join(
            f"{literal(tool.name + dialect.middle)} arguments_{n}"
            for n, tool in enumerate(output.tools)
        )
        return [
            f"calls: {literal(dialect.start)} call {more} {literal(dialect.end)}",
            f"call: {literal(dialect.head)} ({choices}) {literal(dialect.tail)}",
            *(
                f"arguments_{n}: {_json({'type': 'object', **tool.parameters}, tool.is_strict)}"
                for n, tool in enumerate(output.tools)
            ),
        ]

    def _literal(self, text: str, markers: Sequence[str]) -> str:
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, markers))})", text))
        return " ".join(
            (each in markers and self._special(each)) or json.dumps(each) for each in pieces
        )

    def _special(self, marker: str) -> str | None:
        """Returns the grammar's name for a marker that is a special token, and otherwise None."""
        token = self._tokenizer.id_of(marker)
        return (
            f"<[{token}]>"
            if token is not None and self._ll_tokenizer.is_special_token(token)
            else None
        )


def _check_size(pending: list[Any]) -> None:
    objects = 0
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict | bool):  # `true` is a schema too
            objects, value = objects + 1, value if isinstance(value, dict) else {}
            pending += value.values()
            objects += _undeclared_names(value)
            named = value.get("patternProperties")
            patterns = [value.get("pattern"), *(named if isinstance(named, dict) else ())]
            if any(isinstance(each, str) and len(each) > MAX_PATTERN_LENGTH for each in patterns):
                raise UserError(f"a schema's pattern may have {MAX_PATTERN_LENGTH} characters")
            if objects > MAX_OBJECTS:
                raise UserError(
                    f"schemas that are enforced may have {MAX_OBJECTS} objects and names in all"
                )


def _undeclared_names(schema: Schema) -> int:
    """Counts the names that are only in `required`. Each costs as much as a property."""
    required, properties = schema.get("required"), schema.get("properties")
    declared = properties if isinstance(properties, dict) else {}
    names = required if isinstance(required, list) else ()
    return sum(not isinstance(name, str) or name not in declared for name in names)


def _json(schema: Schema, is_strict: bool) -> str:
    options = JSON_LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _escape(text: str) -> str:
    return re.escape(text).replace("/", r"\/")
