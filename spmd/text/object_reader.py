"""Reads an object that is still arriving, in JSON or in Gemma's syntax, and streams it as JSON."""

import re
from collections.abc import Callable

from spmd.text.arguments import PYTHON_LITERALS, quoted
from spmd.text.text_reader import SPACE, WORD, TextReader, Waiting

UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')
UNMARKED = re.compile(r"[^<]*")
BARE_KEY = r"""[^\s<"':,{}][^<:,{}\n]*"""
KEY_TEXT = re.compile(r"[^<:,{}\n]*")
VALUE_STARTS = '{["-0123456789tfn'


class ObjectReader:
    def __init__(self, reader: TextReader, send: Callable[[str], None], quote: str = "") -> None:
        """With a `quote`, keys may be bare, and strings may be raw text between two of it."""
        self._reader, self._send, self._quote = reader, send, quote
        self.last_string = reader.at  # where the text of the last string starts

    def take(self, is_after_value: bool = False) -> Waiting[bool]:
        """Returns whether the structure was whole. Numbers and escapes are not checked.

        With `is_after_value`, it takes the rest of an object that has begun.
        """
        reader = self._reader
        starts = VALUE_STARTS + (self._quote[0] + "TFN" if self._quote else "")
        closers, is_key = ["}"] * is_after_value, False
        expected = ",}" if is_after_value else "{"
        while character := (yield from reader.peek()):
            if is_key and self._quote and character not in '"{}:,':
                if not (yield from self._bare_key()):
                    break
                expected, is_key = ":", False
            elif character not in expected:
                break
            elif character in "{[,:}]":
                reader.at += 1
                self._send(character + " " * bool(self._quote and character in ",:"))
                if character in "{[":
                    closers.append("}" if character == "{" else "]")
                elif character in "}]":
                    closers.pop()
                    if not closers:
                        return True
                is_key = character in "{," and closers[-1] == "}"
                expected = "," if character in "}]" else '"' if is_key else starts
                expected += closers[-1] * (character not in ",:")
            elif (yield from self._scalar(character)):
                expected, is_key = ":" if is_key else "," + closers[-1], False
            else:
                break
            space = yield from reader.take_all(SPACE)
            self._send("" if self._quote else space)
        return False

    def _scalar(self, first: str) -> Waiting[bool]:
        if first == '"':
            return (yield from self._string())
        if self._quote.startswith(first):
            return (yield from self._raw_string())
        word = yield from self._reader.take_all(WORD)
        self._send(PYTHON_LITERALS.get(word, word))
        return True

    def _bare_key(self) -> Waiting[bool]:
        if (yield from self._reader.peek()) == self._quote[0]:
            return (yield from self._raw_string())
        key = (yield from self._reader.take_all(KEY_TEXT)).strip()
        self._send(quoted(key[1:-1] if key.startswith("'") and key.endswith("'") else key))
        return True

    def _string(self) -> Waiting[bool]:
        reader = self._reader
        self.last_string = reader.at = reader.at + 1
        self._send('"')
        while character := (yield from reader.peek()):
            start = reader.at
            if character < " ":
                break
            if not reader.take_available(UNESCAPED):
                reader.at += 1
                if character == "\\" and (yield from reader.peek()):
                    reader.at += 1
            self._send(reader.since(start))
            if character == '"':
                return True
        return False

    def _raw_string(self) -> Waiting[bool]:
        reader = self._reader
        if not (yield from reader.take(self._quote)):
            return False
        self._send('"')
        while not (yield from reader.take(self._quote)):
            if not (first := (yield from reader.peek())):
                return False
            reader.at += 1
            self._send(quoted(first + reader.take_available(UNMARKED))[1:-1])
        self._send('"')
        return True


def take_object(reader: TextReader) -> Waiting[str | None]:
    """Takes text with the structure of a JSON object.

    If the structure breaks, it returns None and moves back to the start of the last string,
    because a string that lacks its closing quote swallows whatever follows it.
    """
    start, objects = reader.at, ObjectReader(reader, lambda _: None)
    if (yield from objects.take()):
        return reader.since(start)
    reader.at = objects.last_string
    return None
