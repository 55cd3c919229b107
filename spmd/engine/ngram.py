"""Guessing that the text goes on as it did the last time that it ended like this."""

from collections.abc import Sequence

LENGTHS = (2, 3, 4, 6, 9, 14, 22)  # of the endings that are looked for
SYMBOLS = 0x110000


class Lookup:
    """Keeps the tokens as a string, which Python searches at the speed of memory."""

    def __init__(self) -> None:
        self._text = ""

    def guess(self, tokens: Sequence[int], most: int) -> tuple[list[int], int]:
        """What followed the longest ending that has occurred before, and that ending's length."""
        self._text += "".join(chr(token % SYMBOLS) for token in tokens[len(self._text) :])
        text, matched, after = self._text, 0, len(tokens) - 1
        for length in LENGTHS:
            # A longer ending cannot have occurred later than the shorter one did.
            if length >= len(text) or (at := text.rfind(text[-length:], 0, after)) < 0:
                break
            matched, after = length, at + length
        known = tokens[after : after + most] if matched else ()
        # Where the guess runs into the end of the text, the text is repeating itself.
        return [known[n % len(known)] for n in range(most if known else 0)], matched
