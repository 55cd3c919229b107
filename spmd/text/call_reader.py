"""Reads tool calls whose name stands between tags, and streams their arguments as JSON."""

from collections.abc import Callable, Mapping

from spmd.text.dialects import ToolCallFormat
from spmd.text.object_reader import ObjectReader
from spmd.text.schemas import Schema
from spmd.text.text_reader import SPACE, WORD, TextReader, Waiting


class CallReader:
    """The arguments are one object, unless a subclass reads them otherwise."""

    def __init__(
        self, reader: TextReader, dialect: ToolCallFormat, tools: Mapping[str, Schema]
    ) -> None:
        self._reader, self._dialect, self._tools = reader, dialect, tools

    def name(self, is_reasoning: bool, follows_call: bool) -> Waiting[str | None]:
        """Takes the start of a call and returns its name, or returns None and takes nothing.

        Models sometimes leave out the opener. Such a call must name a tool, or follow another.
        """
        reader, dialect, start = self._reader, self._dialect, self._reader.at
        if (yield from reader.peek()) != dialect.opener[0]:
            return None
        is_opened = yield from reader.take_words(dialect.start)
        if (is_opened or not is_reasoning) and (yield from reader.take_words(dialect.head)):
            name = yield from reader.take_all(WORD)
            if dialect.is_numbered and (yield from reader.take(":")):
                yield from reader.take_all(WORD)
            is_expected = (is_opened or follows_call) and not is_reasoning
            if (
                name
                and (is_expected or name in self._tools)
                and (yield from reader.take_words(dialect.middle))
                and (yield from self._is_at_boundary())
            ):
                return name
        reader.at = start
        return None

    def arguments(self, name: str, send: Callable[[str], None]) -> Waiting[bool]:
        """Sends the arguments in pieces, and returns whether the call was whole.

        If it is cut off, so is the JSON, lest a client run a call that lacks its end.
        """
        reader, dialect = self._reader, self._dialect
        yield from reader.take_all(SPACE)
        is_whole = yield from ObjectReader(reader, send, dialect.quote).take()
        while not is_whole and (character := (yield from reader.peek())):
            start = reader.at
            if (yield from reader.take_any(dialect.markers)):
                if reader.since(start) == dialect.quote:
                    continue
                reader.at = start
                break
            reader.at += 1
            send(character)  # the client can then tell the model what was wrong
        yield from self._take_end()
        return is_whole

    def _take_end(self) -> Waiting[bool]:
        """Takes the tags that end a call. One of them is enough."""
        has_tail = yield from self._reader.take_words(self._dialect.tail)
        return (
            bool(self._dialect.end and (yield from self._reader.take_words(self._dialect.end)))
            or has_tail
        )

    def _is_at_boundary(self) -> Waiting[bool]:
        """Returns whether the arguments come next."""
        yield from self._reader.take_all(SPACE)
        return (yield from self._reader.peek()) == "{"
