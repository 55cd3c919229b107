"""Prompt lookup: drafting the tokens that followed an earlier occurrence of the last n-gram."""

from collections.abc import Sequence

LENGTHS = (2, 3, 4, 6, 9, 14, 22)  # of the n-grams that are looked for
SYMBOLS = 0x110000  # how many characters a string can have


class NgramProposer:
    """Keeps the tokens as a string, which Python searches at the speed of memory."""

    def __init__(self) -> None:
        self._text = ""

    def propose(
        self, tokens: Sequence[int], count: int, draft: Sequence[int] = ()
    ) -> tuple[list[int], int]:
        """Returns `count` tokens that followed the longest match, and the match's length.

        `tokens` must only grow from call to call. The match ends with `draft`, which may change.
        """
        self._text += _as_text(tokens[len(self._text) :])
        tokens = [*tokens, *draft] if draft else tokens
        text, matched, after = self._text + _as_text(draft), 0, len(tokens) - 1
        for length in LENGTHS:
            # A longer n-gram cannot have occurred later than the shorter one did.
            if length >= len(text) or (at := text.rfind(text[-length:], 0, after)) < 0:
                break
            matched, after = length, at + length
        known = tokens[after : after + count] if matched else ()
        # Where the draft runs into the end of the text, the text is repeating itself.
        return [known[n % len(known)] for n in range(count if known else 0)], matched


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(chr(token % SYMBOLS) for token in tokens)
