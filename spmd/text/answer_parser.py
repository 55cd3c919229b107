"""A streaming parser that splits the model's output into reasoning, content and tool calls.

Arguments are streamed as they come. But a stream cannot take a call back, and the small models that
write plain JSON often break it, so such a call is held until it is whole and valid, or long. All
other text is content, and that includes a held call that is malformed or cut off.
"""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec

from spmd.text.arguments import is_object
from spmd.text.call_reader import CallReader
from spmd.text.dialects import (
    CHANNEL,
    GRANITE,
    HARMONY_THINKING,
    MESSAGE,
    START,
    Thinking,
    ToolCallFormat,
)
from spmd.text.object_reader import ObjectReader, take_object
from spmd.text.schemas import Schema
from spmd.text.text_reader import SPACE, WORD, TextReader, Waiting
from spmd.text.xml_calls import XmlCallReader

PROSE = re.compile(r"[^<\[{,;]*")  # no marker or call starts with one of these characters
SPACE_OR_BRACES = re.compile(r"[\s}]*")
CLOSERS = "</tool_call>", "</|tool_call|>"
RECIPIENT = re.compile(r"to=(functions\.)?([\w.+-]+)")
MAX_HELD = 256  # characters of arguments

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    kind: Kind  # a call's text is its name, and its arguments are the parts that follow
    text: str


class _Call(NamedTuple):
    name: str
    arguments: str
    is_sent: bool = False


class _CallObject(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class AnswerParser:
    def __init__(
        self, thinking: Thinking | None, dialect: ToolCallFormat | None, tools: Mapping[str, Schema]
    ) -> None:
        """`tools` has the schema of each function's parameters."""
        self.calls = 0
        self.is_in_call = False  # at the end, whether the last call was cut off
        self._thinking, self._dialect, self._tools = thinking, dialect, tools
        # Granite 3.1 often spells its opener as Qwen does.
        self._openers = [dialect.opener] if dialect and dialect.opener else []
        self._openers += ["<tool_call>"] * (dialect == GRANITE)
        self._reader, self._parts = TextReader(), list[Part]()
        self._tagged: CallReader | None = None
        if dialect and dialect.tags:
            self._tagged = XmlCallReader(self._reader, dialect, dialect.tags, tools)
        elif dialect and dialect.markers:
            self._tagged = CallReader(self._reader, dialect, tools)
        self._markers = [marker for each in (thinking, dialect) if each for marker in each.markers]
        self._channel: Kind = "content"  # what the text of Harmony's current message is
        self._gaps = dict[Kind, str]()  # what sets the next text apart from an earlier message's
        self._late_closer = ""  # of reasoning that a call has ended
        self._space = list[str]()  # held back, since white space next to markup is dropped
        self._space_before_call = ""
        self._has_content = self._follows_call = False
        self._in_calls = False  # whether another call may come without an opener
        self._in_list = False  # whether a square bracket is open around the calls
        self._parsing = self._parse()

    def feed(self, text: str, is_final: bool = False) -> list[Part]:
        """Takes the next piece of text, and returns the parts that it completes."""
        self._reader.append(text, is_final)
        next(self._parsing, None)
        parts, self._parts = self._parts, []
        runs = groupby((part for part in parts if part.text), lambda part: part.kind)
        return [Part(kind, "".join(part.text for part in run)) for kind, run in runs]

    def _parse(self) -> Waiting[None]:
        reader, thinking = self._reader, self._thinking
        if thinking and thinking != HARMONY_THINKING:
            yield from reader.take_all(SPACE)
            if thinking.is_open or (yield from reader.take(thinking.opener)):
                yield from self._reasoning(thinking)
            else:
                reader.at = 0
        while character := (yield from reader.peek()):
            start = reader.at
            # Without its opener, a call is known only by a brace that starts the answer.
            is_first = not (self._has_content or self.calls)
            may_be_bare = is_first and character == "{"
            if self._late_closer and (yield from reader.take(self._late_closer)):
                self._late_closer = ""
            elif not (yield from self._markup(may_be_bare)):
                self._add_text(self._channel, self._prose(start))
        if not self._follows_call:
            self._parts.append(Part(self._channel, self._take_space()))

    def _markup(self, may_be_bare: bool) -> Waiting[bool]:
        """Takes the call, the start of a channel or the stray marker that is here, if one is."""
        reader, thinking = self._reader, self._thinking
        if thinking == HARMONY_THINKING:
            is_taken = yield from self._header()
        elif thinking and thinking.markers and (yield from reader.take(thinking.opener)):
            yield from self._reasoning(thinking)
            return True
        elif may_be_bare and (not self._openers or (yield from self._names_a_tool())):
            is_taken = yield from self._json_call(may_be_bare=True)
        elif self._tagged:
            is_taken = yield from self._tagged_call()
        else:
            is_taken = yield from self._json_call(may_be_bare=False)
        return is_taken or (yield from reader.take_any(self._markers))

    def _names_a_tool(self) -> Waiting[bool]:
        """Returns whether an object starts here with the name of a tool, and takes nothing."""
        reader, start = self._reader, self._reader.at
        is_named = self._dialect and (yield from reader.take_words('{ "name" : "'))
        is_tool = is_named and (yield from reader.take_any([f'{each}"' for each in self._tools]))
        reader.at = start
        return bool(is_tool)

    def _header(self) -> Waiting[bool]:
        """Takes the header of a message in Harmony, whose recipient may be on either side of its
        channel. What goes to a tool that was not offered, such as a browser, is reasoning."""
        reader, start = self._reader, self._reader.at
        if not (yield from reader.take_any([START, CHANNEL] + [" to="] * (start == 0))):
            return False
        while not (yield from reader.take(MESSAGE)):
            if not (yield from reader.peek()):
                return True
            reader.at += 1
        header = reader.since(start)
        recipient = RECIPIENT.search(header)
        self._space.clear()
        self._gaps = dict.fromkeys(self._gaps, "\n\n")
        if recipient and self._tagged and (recipient[1] or recipient[2] in self._tools):
            yield from self._stream_call(self._tagged, recipient[2])
            return True
        is_private = recipient or f"{CHANNEL}analysis" in header
        is_answer = f"{CHANNEL}final" in header or not is_private
        self._channel = "content" if is_answer else "reasoning"
        return True

    def _reasoning(self, thinking: Thinking) -> Waiting[None]:
        reader = self._reader
        yield from reader.take_all(SPACE)
        while not (yield from reader.take(thinking.closer)):
            if not (yield from reader.peek()):
                self._parts.append(Part("reasoning", self._take_space()))
                return
            if (yield from self._tagged_call(is_reasoning=True)):  # a model may skip the closer
                self._late_closer = thinking.closer
                return
            if not (yield from reader.take_any(self._markers)):
                self._add_text("reasoning", self._prose(reader.at))
        self._space.clear()
        yield from reader.take_all(SPACE)

    def _prose(self, start: int) -> str:
        """Returns at least one character from `start`, and stops where markup might begin."""
        self._reader.at = max(self._reader.at, start + 1)
        self._reader.take_available(PROSE)
        return self._reader.since(start)

    def _tagged_call(self, is_reasoning: bool = False) -> Waiting[bool]:
        """Streams the call that starts here, if one does."""
        calls = self._tagged
        if not (calls and (name := (yield from calls.name(is_reasoning, self._follows_call)))):
            return False
        yield from self._stream_call(calls, name)
        return True

    def _stream_call(self, calls: CallReader, name: str) -> Waiting[None]:
        self._add_call(name)
        self.is_in_call = True
        self.is_in_call = not (yield from calls.arguments(name, self._add_arguments))

    def _json_call(self, may_be_bare: bool) -> Waiting[bool]:
        if not (self._dialect and (call := (yield from self._call(may_be_bare)))):
            return False
        if not call.is_sent:
            self._add_call(call.name)
            self._add_arguments(call.arguments)
        yield from self._end_of_call()
        return True

    def _call(self, may_be_bare: bool) -> Waiting[_Call | None]:
        """Returns the call that starts here, or None with the reader where the search goes on."""
        reader = self._reader
        if (yield from self._reader.take_any(self._openers)):
            self._in_calls = self._in_list = False
            return (yield from self._call_after_opener())
        if not (self._in_calls or may_be_bare):
            return None
        if (yield from self._reader.take_any((",", ";"))):
            yield from reader.take_all(SPACE)
        # After prose or a malformed call, or with no opener at all, any JSON might look like one.
        is_expected = self._follows_call and bool(self._openers)
        return (yield from self._call_object(is_expected))

    def _call_after_opener(self) -> Waiting[_Call | None]:
        reader = self._reader
        yield from reader.take_all(SPACE)
        start = reader.at
        is_list = yield from reader.take("[")
        yield from reader.take_all(SPACE)
        if (yield from reader.peek()) == "{":
            self._in_calls = self._in_list = is_list
            return (yield from self._call_object(is_expected=True))
        reader.at = start
        name = yield from reader.take_all(WORD)
        if (yield from reader.take("[CALL_ID]")):
            yield from reader.take_all(WORD)
        if not (name and (yield from reader.take("[ARGS]"))):
            return None
        yield from reader.take_all(SPACE)
        if (yield from self._stream_if_long(name)):
            return _Call(name, "", is_sent=True)
        arguments = yield from take_object(reader)
        return _Call(name, arguments) if arguments and is_object(arguments) else None

    def _call_object(self, is_expected: bool) -> Waiting[_Call | None]:
        """Reads a call that is written as one JSON object, with its keys in any order."""
        if name := (yield from self._long_call_object()):
            self._in_calls = True
            return _Call(name, "", is_sent=True)
        if not (text := (yield from take_object(self._reader))):
            return None
        try:
            call = msgspec.json.decode(text, type=_CallObject)
            arguments = bytes(call.arguments or call.parameters).decode()
            if arguments.startswith('"'):  # JSON within a string, as in OpenAI's API
                arguments = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            return None
        if not is_expected and call.name not in self._tools:
            return None
        if not is_expected and self._openers and not arguments:
            return None
        arguments = "{}" if arguments in ("", "null") else arguments
        if not (call.name and is_object(arguments)):
            return None
        self._in_calls = True
        return _Call(call.name, arguments)

    def _long_call_object(self) -> Waiting[str | None]:
        """Streams a long call whose name comes first and returns that, or takes nothing."""
        reader, start = self._reader, self._reader.at
        if (yield from reader.take("{")) and (yield from reader.take_words('"name" : "')):
            name = yield from reader.take_all(WORD)
            for key in ("arguments", "parameters"):
                if (yield from reader.take_words(f'" , "{key}" :')) and (
                    yield from self._stream_if_long(name)
                ):
                    if not self.is_in_call:
                        yield from reader.take_all(SPACE)
                        yield from ObjectReader(reader, lambda _: None).take(is_after_value=True)
                    return name
        reader.at = start
        return None

    def _stream_if_long(self, name: str) -> Waiting[bool]:
        """Streams a call of a tool if its arguments, which start here, are too long to hold."""
        reader, held, calls = self._reader, list[str](), self.calls
        yield from reader.take_all(SPACE)
        start = reader.at

        def send(text: str) -> None:
            held.append(text)
            if reader.at - start > MAX_HELD:
                if self.calls == calls:
                    self._add_call(name)
                self._add_arguments("".join(held))
                held.clear()

        is_whole = name in self._tools and (yield from ObjectReader(reader, send).take())
        if self.calls == calls:
            reader.at = start
            return False
        self.is_in_call = not is_whole
        return True

    def _end_of_call(self) -> Waiting[None]:
        """Takes the bracket and the tag that close the calls, and any spare braces before them."""
        for closers in [("]",)] * self._in_list + [CLOSERS]:
            start = self._reader.at
            yield from self._reader.take_all(SPACE_OR_BRACES)
            if (yield from self._reader.take_any(closers)):
                self._in_calls = self._in_list = False
            else:
                self._reader.at = start

    def _add_arguments(self, text: str) -> None:
        self._parts.append(Part("arguments", text))

    def _add_call(self, name: str) -> None:
        self._parts.append(Part("call", name))
        self.calls += 1
        space = self._take_space()
        if not (self._follows_call and self._space_before_call):
            self._space_before_call = space
        self._follows_call = True

    def _add_text(self, kind: Kind, text: str) -> None:
        if words := text.strip():
            space = self._take_space() + text[: len(text) - len(text.lstrip())]
            if self._follows_call:  # one run of white space keeps the prose on both sides apart
                space = (space or self._space_before_call) if self._has_content else ""
            self._parts.append(Part(kind, (self._gaps.get(kind) or space) + words))
            self._gaps[kind] = ""
            self._has_content, self._follows_call = kind == "content", False
        self._space.append(text[len(text.rstrip()) :])

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space
