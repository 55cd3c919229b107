"""Sorting an answer into reasoning, text and tool calls, as it comes."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Literal, NamedTuple

from spmd.io.text.dialects import GRANITE, Dialect, Thinking
from spmd.io.text.stream import split_unfinished

FILLER = re.compile(r'(?:\[TOOL_CALLS\]|</?\|?tool_call\|?>|"id"\s*:\s*"\w*"|[\s\[\],;}])*+')
HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([\w.-]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
    r"|([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)"
)


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]  # a call's text is its name
    text: str


class AnswerParser:
    """Each state takes what it can from `_held`, and may hand over to another."""

    def __init__(
        self, thinking: Thinking | None, dialect: Dialect | None, tools: Collection[str]
    ) -> None:
        self.calls = 0
        self._thinking, self._dialect, self._tools = thinking, dialect, tools
        # Granite 3.1 often spells its opener as Qwen does.
        self._openers = [dialect.opener] if dialect and dialect.opener else []
        self._openers += ["<tool_call>"] * (dialect == GRANITE)
        self._held, self._is_final, self._trims = "", False, False
        self._depth, self._in_string, self._is_escaped = 0, False, False
        self._state: Callable[[], Iterator[Part]] = self._start
        if thinking and thinking.is_open:
            self._state, self._trims = self._reasoning, True

    def feed(self, text: str, is_final: bool = False) -> list[Part]:
        self._held, self._is_final = self._held + text, is_final
        parts, state = list[Part](), None
        while state != self._state:
            state = self._state
            if self._trims:
                self._held = self._held.lstrip()
                self._trims = not self._held
            parts += state()
        return [part for part in parts if part.text]

    def _start(self) -> Iterator[Part]:
        opener, text = self._thinking.opener if self._thinking else "", self._held.lstrip()
        if opener and text.startswith(opener):
            self._held, self._state, self._trims = text[len(opener) :], self._reasoning, True
        elif self._is_final or not (opener and opener.startswith(text)):
            self._state = self._answer
        yield from ()

    def _reasoning(self) -> Iterator[Part]:
        assert self._thinking
        text, has_ended = self._until([self._thinking.closer])
        yield Part("reasoning", text)
        if has_ended:
            self._held = self._held.lstrip().removeprefix(self._thinking.closer)
            self._state, self._trims = self._answer, True

    def _answer(self) -> Iterator[Part]:
        if not self._dialect or self._openers:
            self._state = self._content
        elif text := self._held.lstrip():
            self._state = self._calls if text.startswith("{") else self._content
        yield from ()

    def _content(self) -> Iterator[Part]:
        text, has_ended = self._until(self._openers)
        yield Part("content", text)
        if has_ended:
            self._state = self._calls

    def _until(self, markers: list[str]) -> tuple[str, bool]:
        """Takes the text before the first marker, but not the white space just before it."""
        held = self._held
        if places := [held.index(marker) for marker in markers if marker in held]:
            text = held[: min(places)].rstrip()
            self._held = held[len(text) :]
            return text, True
        text = (
            held if self._is_final or not markers else split_unfinished(held, markers)[0].rstrip()
        )
        self._held = held[len(text) :]
        return text, False

    def _calls(self) -> Iterator[Part]:
        head = HEAD.match(self._held, self._past_filler(0))
        if head and self._is_tool(name := head[1] or head[2]):
            self._held, self._state = self._held[head.end() :], self._arguments
            self.calls += 1
            yield Part("call", name)
        elif self._is_final:
            yield from self._unusual_calls()

    def _arguments(self) -> Iterator[Part]:
        text, self._held = self._held, ""
        for n, letter in enumerate(text):
            if self._in_string:
                self._in_string = self._is_escaped or letter != '"'
                self._is_escaped = not self._is_escaped and letter == "\\"
                continue
            self._in_string = letter == '"'
            self._depth += (letter in "{[") - (letter in "}]")
            if not self._depth:
                text, self._held, self._state = text[: n + 1], text[n + 1 :], self._calls
                break
        yield Part("arguments", text)

    def _unusual_calls(self) -> Iterator[Part]:
        """At the end: whole objects with their keys in any order. What is no call is text."""
        at = 0
        while True:
            try:
                call, stop = json.JSONDecoder().raw_decode(self._held, self._past_filler(at))
                arguments = call.get("arguments", call.get("parameters", {}))
                if not self._is_tool(call["name"]):
                    break
            except (ValueError, KeyError, AttributeError, RecursionError):
                break
            at, self.calls = stop, self.calls + 1
            yield Part("call", call["name"])
            is_text = isinstance(arguments, str)
            yield Part(
                "arguments", arguments if is_text else json.dumps(arguments, ensure_ascii=False)
            )
        yield Part("content", self._held[self._past_filler(at) if self.calls else 0 :])
        self._held = ""

    def _is_tool(self, name: object) -> bool:
        """With no opener, any JSON might look like a call."""
        return isinstance(name, str) and bool(name) and (bool(self._openers) or name in self._tools)

    def _past_filler(self, at: int) -> int:
        filler = FILLER.match(self._held, at)
        assert filler
        return filler.end()
