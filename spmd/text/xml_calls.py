"""Reads tool calls whose arguments are raw text between tags, and streams them as JSON.

Nothing in a value is escaped, so a closing tag ends it only if the next parameter or the end of
the call follows. White space between tags is free.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from spmd.text.arguments import MAX_SCALAR, NOT_STRING, STRING, ValueType, quoted, value_type
from spmd.text.call_reader import CallReader
from spmd.text.dialects import ParameterTags, ToolCallFormat
from spmd.text.schemas import Schema
from spmd.text.text_reader import SPACE, TextReader, Waiting

KEY_CHARACTER = r'[^<>"\n]'
KEY = re.compile(f"{KEY_CHARACTER}*")
PLAIN = re.compile(r"[^<\n]*")  # the end of a value starts with one of these characters


class _Parameter(NamedTuple):
    key: str
    type: ValueType | None  # if its tag gives one


class XmlCallReader(CallReader):
    def __init__(
        self,
        reader: TextReader,
        dialect: ToolCallFormat,
        tags: ParameterTags,
        tools: Mapping[str, Schema],
    ) -> None:
        super().__init__(reader, dialect, tools)
        self._tags = tags

    def arguments(self, name: str, send: Callable[[str], None]) -> Waiting[bool]:
        send("{")
        separator = ""
        while parameter := (yield from self._parameter()):
            send(f"{separator}{quoted(parameter.key)}: ")
            separator = ", "
            type = parameter.type or value_type(self._tools.get(name), parameter.key)
            yield from self._value(type, send)
        if is_whole := (yield from self._take_end()):
            send("}")
        return is_whole

    def _parameter(self) -> Waiting[_Parameter | None]:
        """Takes the tags before a value, if they come next."""
        tags, start = self._tags, self._reader.at
        if (yield from self._reader.take_words(tags.key)):
            key = yield from self._reader.take_all(KEY)
            if (yield from self._reader.take_words(tags.value)):
                return _Parameter(key, STRING if tags.json_value else None)
            if tags.json_value and (yield from self._reader.take_words(tags.json_value)):
                return _Parameter(key, NOT_STRING)
        self._reader.at = start
        return None

    def _value(self, type: ValueType, send: Callable[[str], None]) -> Waiting[None]:
        """Sends a string as it arrives, and any other value once it is known to be valid."""
        reader, held, is_string = self._reader, list[str](), False
        yield from reader.take(self._tags.padding)
        beginning = ""
        while (yield from reader.peek()):
            start = reader.at
            if (yield from self._take_end_of_value()):
                send('"' if is_string else type.to_json("".join(held)))
                return
            reader.at = start + 1
            reader.take_available(PLAIN)
            held.append(reader.since(start))
            beginning = (beginning + held[-1])[: MAX_SCALAR + 1]
            if is_string or type.is_string(beginning):
                send(quoted("".join(held))[is_string:-1])
                held, is_string = [], True
        if not is_string:
            send(quoted("".join(held))[:-1])

    def _take_end_of_value(self) -> Waiting[bool]:
        reader, dialect = self._reader, self._dialect
        yield from reader.take(self._tags.padding)
        if (yield from reader.take(self._tags.closer)):
            return (yield from self._is_at_boundary()) or (yield from self._is_at_end(""))
        # Models sometimes leave the last value of an answer open.
        is_tag = (yield from reader.peek()) == "<"
        return is_tag and (yield from self._is_at_end(dialect.tail + dialect.end))

    def _is_at_boundary(self) -> Waiting[bool]:
        """Returns whether a parameter or the end of the call comes next."""
        start = self._reader.at
        found = bool((yield from self._parameter()) or (yield from self._take_end()))
        self._reader.at = start
        return found

    def _is_at_end(self, tags: str) -> Waiting[bool]:
        """Returns whether these tags are all that is left of the answer."""
        reader, start = self._reader, self._reader.at
        if found := (yield from self._reader.take_words(tags)):
            yield from reader.take_all(SPACE)
            found = not (yield from reader.peek())
        reader.at = start
        return found
