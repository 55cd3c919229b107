"""Reading text that is still arriving, for parsers that are written as generators.

A method yields when it needs more text to decide, so no result depends on how the text was cut.
"""

import re
from collections.abc import Collection, Generator

type Waiting[T] = Generator[None, None, T]

WINDOW = 256  # characters that are matched at a time, which bounds the cost of each call
SPACE = re.compile(r"\s*")
WORD = re.compile(r"[\w.+-]*")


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

    def take_any(self, literals: Collection[str]) -> Waiting[bool]:
        for literal in literals:
            if (yield from self.take(literal)):
                return True
        return False

    def take_words(self, words: str) -> Waiting[bool]:
        """Takes all of these words or none, with any white space before each."""
        start = self.at
        for word in words.split():
            yield from self.take_all(SPACE)
            if not (yield from self.take(word)):
                self.at = start
                return False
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

    def _read(self, start: int, count: int) -> str:
        return "".join(self._characters[start : start + count])
