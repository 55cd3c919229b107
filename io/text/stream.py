"""Turning tokens into text as they come, without showing half a character or a stop string."""

from collections.abc import Sequence

from spmd.io.text.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        context: Sequence[int] = (),
        markers: Sequence[str] = (),
    ) -> None:
        """`context` is what the text continues; it decides whether a first space is kept.

        Special tokens give no text, unless they are among `markers`.
        """
        self._markers = tokenizer.special_ids(markers) if markers else {}
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, [stop for stop in stops if stop]
        self._window = list(context[-8:])
        while len(self._window) > 1 and tokenizer.decode(self._window).startswith(INCOMPLETE):
            del self._window[0]
        self._shown = len(self._window)  # tokens of the window whose text is out already
        self._held = ""

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._markers:
            return self._release(self._markers[token])
        self._window.append(token)
        text = self._unshown()
        if not text or text.endswith(INCOMPLETE):
            return ""
        self._window = self._window[self._shown :]
        self._shown = len(self._window)
        return self._release(text)

    def finish(self) -> str:
        """What was held back, less a character that the last token left incomplete."""
        text = "" if self.stopped else self._release(self._unshown().rstrip(INCOMPLETE))
        return text + self._held

    def _unshown(self) -> str:
        before = self._tokenizer.decode(self._window[: self._shown])
        text = self._tokenizer.decode(self._window)
        if text.startswith(before):
            return text[len(before) :]
        # One stray byte makes a byte-fallback decoder reject the whole run that it joins.
        return self._tokenizer.decode(self._window[self._shown :])

    def _release(self, text: str) -> str:
        text = self._held + text
        if ends := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(ends)]
        text, self._held = split_unfinished(text, self._stops)
        return text


def split_unfinished(text: str, markers: Sequence[str]) -> tuple[str, str]:
    """Splits off an end that may yet grow into one of the markers."""
    starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    safe = next((i for i in starts if any(m.startswith(text[i:]) for m in markers)), len(text))
    return text[:safe], text[safe:]
