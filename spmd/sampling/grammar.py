"""Holding an answer to a JSON schema or to tool calls, with llguidance."""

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
from spmd.text.dialects import CALL_MARKERS, Dialect, Thinking
from spmd.text.tokenizer import Tokenizer

Schema = Mapping[str, Any]
# Given a free hand with white space, a small model may never stop writing it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses through a schema, and takes time by the square of its properties.
MAX_OBJECTS, MAX_PATTERN = 2000, 1000
STACK_BYTES = 256 << 20  # untouched, it takes no memory
ANY_TEXT = r"(.|\n)*"


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool  # if not, keywords that cannot be enforced are passed over


class Form(NamedTuple):
    """What an answer may be: after any reasoning, its text or else calls."""

    thinking: Thinking | None = None
    schema: Schema | None = None  # of the text
    dialect: Dialect | None = None
    tools: Sequence[Tool] = ()
    must_call: bool = False
    one_call: bool = False


class Grammar:
    """Follows one answer."""

    def __init__(self, start: LLMatcher, stop_ids: Sequence[int], only_stop: bytes) -> None:
        """`start` is never changed, and `only_stop` is the mask that ends an answer."""
        self._start, self._stop_ids, self._only_stop = start, stop_ids, only_stop
        self.problem: str | None = None

    def another(self) -> "Grammar":
        """For one more answer of the same form."""
        return Grammar(self._start, self._stop_ids, self._only_stop)

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def allowed(self, draft: list[int]) -> bytes | None:
        """A compressed bit for each token that may follow. None after a draft that cannot stand."""
        matcher = self._matcher
        if any(token in self._stop_ids for token in draft):
            return None
        if draft:  # a guess that is too much for the parser must not spoil the answer
            matcher = matcher.deep_copy()
            if matcher.try_consume_tokens(draft) < len(draft):
                return None
        mask = matcher.compute_bitmask()
        return zlib.compress(self._only_stop if matcher.is_error() else mask, 1)

    def accept(self, token: int) -> None:
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
        elif not self._matcher.is_accepting():
            self.problem = "the schema is too complex to follow; simplify it"


class Grammars:
    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        try:
            self._words = LLTokenizer(tokenizer.json, tokenizer.size, list(stop_ids) or None)
        except ValueError as error:
            raise UserError(f"this tokenizer allows no schemas or logprobs: {error}") from None
        self._matcher = lru_cache(8)(self._compile)
        is_stop = np.isin(np.arange(tokenizer.size), stop_ids)
        self._only_stop = np.packbits(is_stop, bitorder="little").tobytes()

    def token_bytes(self, token: int) -> bytes:
        return self._words.decode_bytes([token])

    def start(self, form: Form) -> Grammar:
        if not self._stop_ids:
            raise UserError("this model has no stop token, so it cannot follow a schema")
        _check_size([form.schema, *(tool.parameters for tool in form.tools)])
        return Grammar(self._matcher(self._lark(form)), self._stop_ids, self._only_stop)

    def _compile(self, lark: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        threading.stack_size(STACK_BYTES)  # of the threads that start from here on
        with ThreadPoolExecutor(1) as deep:
            matcher = deep.submit(LLMatcher, self._words, lark, log_level=0, limits=limits).result()
        matcher.compute_bitmask()
        if matcher.is_error():
            raise UserError(f"the schema cannot be enforced: {matcher.get_error()[:300]}")
        return matcher

    def _lark(self, form: Form) -> str:
        answers, rules = ["calls"] * bool(form.tools), []
        if form.dialect and form.tools:
            rules += self._call_rules(form, form.dialect)
        if form.schema is not None and not form.must_call:
            answers.append("content")
            rules.append(f"content: {_json(form.schema, is_strict=True)}")
        elif form.dialect and not form.must_call:
            answers.append("TEXT calls?" if self._special(form.dialect.opener) else "TEXT")
            rules.append(f"TEXT: /(.|\\n)+/ & ~/{self._not_text(form, form.dialect)}/")
        start = f"({' | '.join(answers)})"
        if thinking := form.thinking:
            opener, closer = (self._literal(each, thinking[:2]) for each in thinking[:2])
            if self._special(thinking.closer):
                text = f"/{ANY_TEXT}/ & ~/{ANY_TEXT}{_escape(thinking.closer)}{ANY_TEXT}/"
                rules += [f"thought: THOUGHT {closer}", f"THOUGHT: {text}"]
            else:
                rules.append(f"thought[lazy]: /{ANY_TEXT}/ {closer}")
            thought = r"thought /\n{1,2}/?"
            start = f"{thought} {start}" if thinking.is_open else f"({opener} {thought})? {start}"
        return "\n".join([f"start: {start}", *rules])

    def _not_text(self, form: Form, dialect: Dialect) -> str:
        """What the parser would take for a call, or for reasoning."""
        calls = "<\\|?tool_call\\|?>|\\[TOOL_CALLS\\]"
        pattern = f"{ANY_TEXT}({calls})" if dialect.opener else r"\s*\{"
        thought = rf"|\s*{_escape(form.thinking.opener)}" if form.thinking else ""
        return f"({pattern}{thought}){ANY_TEXT}"

    def _call_rules(self, form: Form, dialect: Dialect) -> list[str]:
        def literal(text: str) -> str:
            return self._literal(text, CALL_MARKERS)

        is_single = form.one_call or dialect.between is None
        more = "" if is_single else f"({literal(dialect.between or '')} call)*"
        choices = " | ".join(
            f"{literal(tool.name + dialect.middle)} arguments_{n}"
            for n, tool in enumerate(form.tools)
        )
        return [
            f"calls: {literal(dialect.start)} call {more} {literal(dialect.end)}",
            f"call: {literal(dialect.head)} ({choices}) {literal(dialect.tail)}",
            *(
                f"arguments_{n}: {_json({'type': 'object', **tool.parameters}, tool.is_strict)}"
                for n, tool in enumerate(form.tools)
            ),
        ]

    def _literal(self, text: str, markers: Sequence[str]) -> str:
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, markers))})", text))
        return " ".join(
            (each in markers and self._special(each)) or json.dumps(each) for each in pieces
        )

    def _special(self, marker: str) -> str | None:
        """How the grammar names it, if it is a token that no text can match."""
        token = self._tokenizer.id_of(marker)
        return f"<[{token}]>" if token is not None and self._words.is_special_token(token) else None


def _check_size(left: list[Any]) -> None:
    objects = 0
    while left:
        if isinstance(value := left.pop(), list):
            left += value
        elif isinstance(value, dict | bool):  # `true` is a schema too
            objects, value = objects + 1, value if isinstance(value, dict) else {}
            left += value.values()
            objects += _undeclared_names(value)
            named = value.get("patternProperties")
            patterns = [value.get("pattern"), *(named if isinstance(named, dict) else ())]
            if any(isinstance(each, str) and len(each) > MAX_PATTERN for each in patterns):
                raise UserError(f"a schema's pattern may have {MAX_PATTERN} characters")
            if objects > MAX_OBJECTS:
                raise UserError(
                    f"schemas that are enforced may have {MAX_OBJECTS} objects and names in all"
                )


def _undeclared_names(schema: Schema) -> int:
    """A name that is only in `required` costs as much as a property does."""
    required, properties = schema.get("required"), schema.get("properties")
    declared = properties if isinstance(properties, dict) else {}
    names = required if isinstance(required, list) else ()
    return sum(not isinstance(name, str) or name not in declared for name in names)


def _json(schema: Schema, is_strict: bool) -> str:
    options = LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _escape(text: str) -> str:
    return re.escape(text).replace("/", r"\/")
