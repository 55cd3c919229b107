"""Reading text that is still arriving, for parsers that are written as generators.

A method yields when it needs more text to decide, so no result depends on how the text was cut.
"""

import re
from collections.abc import Generator

type Waiting[T] = Generator[None, None, T]

WINDOW = 256  # characters that are matched at a time, which bounds the cost of each call
SPACE = re.compile(r"\s*")
WORD = re.compile(r"[\w.+-]*")
UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')
VALUE_STARTS = '{["-0123456789tfn'


class TextReader:
    def __init__(self) -> None:
        self.at = 0  # a parser may move it back
        self._characters, self._is_final = list[str](), False  # a list grows without being copied

    def append(self, text: str, is_final: bool) -> None:
        self._characters += text
        self._is_final = is_final

    def since(self, start: int) -> str:
        return self._read(start, self.at - start)

    def peek(self) -> Waiting[str]:
        """Returns the next character, or nothing at the end."""
        while not (character := self._read(self.at, 1)) and not self._is_final:
            yield
        return character

    def take(self, literal: str) -> Waiting[bool]:
        """Moves past `literal` if it comes next."""
        while (found := self._read(self.at, len(literal))) != literal:
            if self._is_final or not literal.startswith(found):
                return False
            yield
        self.at += len(literal)
        return True

    def take_available(self, run: re.Pattern[str]) -> str:
        """Takes some characters of a class, such as `[a-z]*`, without waiting for more."""
        match = run.match(self._read(self.at, WINDOW))
        assert match
        self.at += match.end()
        return match[0]

    def take_all(self, run: re.Pattern[str]) -> Waiting[str]:
        """Takes characters of a class until one comes that is not of it."""
        start = self.at
        while (yield from self.peek()) and self.take_available(run):
            pass
        return self.since(start)

    def take_object(self) -> Waiting[str | None]:
        """Takes text with the structure of a JSON object. Numbers and escapes are not checked.

        If the structure breaks, it returns None and moves back to the start of the last string,
        because a string that lacks its closing quote swallows whatever follows it.
        """
        start = resume = self.at
        closers, expected, is_key = list[str](), "{", False
        while (character := (yield from self.peek())) and character in expected:
            self.at += 1
            if character in "{[":
                is_key = character == "{"
                closers.append("}" if is_key else "]")
                expected = ('"' if is_key else VALUE_STARTS) + closers[-1]
            elif character in ",:":
                is_key = character == "," and closers[-1] == "}"
                expected = '"' if is_key else VALUE_STARTS
            elif character in "}]":
                closers.pop()
                if not closers:
                    return self.since(start)
                expected = "," + closers[-1]
            elif character == '"':
                resume = self.at
                if not (yield from self._take_rest_of_string()):
                    break
                expected = ":" if is_key else "," + closers[-1]
            else:
                yield from self.take_all(WORD)
                expected = "," + closers[-1]
            yield from self.take_all(SPACE)
        self.at = resume
        return None

    def _take_rest_of_string(self) -> Waiting[bool]:
        while True:
            yield from self.take_all(UNESCAPED)
            if not ((yield from self.take("\\")) and (yield from self.peek())):
                return (yield from self.take('"'))
            self.at += 1

    def _read(self, start: int, count: int) -> str:
        return "".join(self._characters[start : start + count])
