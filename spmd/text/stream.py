"""Turning tokens into text as they come, without showing half a character or a stop string."""

from collections.abc import Sequence

from spmd.text.dialects import Thinking
from spmd.text.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
MAX_PENDING = 64  # tokens that end inside a character, after which their bytes count as invalid
SURROGATES = range(0xD800, 0xE000)  # no decoded text has these, so they can stand for tokens


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        context: Sequence[int] = (),
        markers: Sequence[str] = (),
        thinking: Thinking | None = None,
    ) -> None:
        """`context` is what the text continues; it decides whether a first space is kept.

        Special tokens give no text, unless they are among `markers`. Even so, they match a stop
        string that spells them out whole. With `thinking`, stop strings pass over the reasoning.
        """
        stops, tags = [stop for stop in stops if stop], thinking[:2] if thinking and stops else ()
        self._specials = tokenizer.special_ids(markers) if markers else {}
        named = tokenizer.special_ids("\0".join([*stops, *tags])) if stops else {}
        hidden = [id for id in named if id not in self._specials]
        stand_ins = dict(zip(hidden, map(chr, SURROGATES), strict=False))
        self._specials |= stand_ins
        self._unhide = dict.fromkeys(map(ord, stand_ins.values()))

        def as_tokens(text: str) -> str:
            for id, stand_in in stand_ins.items():
                text = text.replace(named[id], stand_in)
            return text

        if thinking := thinking if stops else None:
            thinking = Thinking(as_tokens(thinking.opener), as_tokens(thinking.closer), thinking[2])
        self._stops = StopMatcher([*dict.fromkeys([*stops, *map(as_tokens, stops)])], thinking)
        self._tokenizer, self._window = tokenizer, list(context[-8:])
        while len(self._window) > 1 and tokenizer.decode(self._window).startswith(INCOMPLETE):
            del self._window[0]
        self._shown = len(self._window)  # tokens of the window whose text is out already

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._specials:
            return self._stops.feed(self._specials[token]).translate(self._unhide)
        self._window.append(token)
        text = self._unshown()
        if not text and not self._tokenizer.decode([token, token]):
            self._window.pop()  # a special token, of which a long run would slow every later one
        is_pending = len(self._window) - self._shown < MAX_PENDING
        if not text or (text.endswith(INCOMPLETE) and is_pending):
            return ""
        self._window = self._window[self._shown :]
        self._shown = len(self._window)
        return self._stops.feed(text).translate(self._unhide)

    def finish(self) -> str:
        """What was held back, less a character that the last token left incomplete."""
        if self.stopped:
            return ""
        text = self._stops.feed(self._unshown().rstrip(INCOMPLETE), is_final=True)
        return text.translate(self._unhide)

    def _unshown(self) -> str:
        before = self._tokenizer.decode(self._window[: self._shown])
        text = self._tokenizer.decode(self._window)
        if text.startswith(before):
            return text[len(before) :]
        # One stray byte makes a byte-fallback decoder reject the whole run that it joins.
        return self._tokenizer.decode(self._window[self._shown :])


class StopMatcher:
    """Passes text on up to the first stop string in the answer, which follows any reasoning."""

    def __init__(self, stops: Sequence[str], thinking: Thinking | None) -> None:
        self.stopped = False
        self._stops, self._held = stops, ""
        self._opener, self._closer, is_open = thinking or ("", "", False)
        self._phase = "reasoning" if is_open else "start" if thinking else "answer"

    def feed(self, text: str, is_final: bool = False) -> str:
        """Holds back an end that may yet become a stop string."""
        text, passed = self._held + text, ""
        if self._phase == "start":
            if text.lstrip().startswith(self._opener):
                self._phase = "reasoning"
            elif is_final or not self._opener.startswith(text.lstrip()):
                self._phase = "answer"
            else:
                self._held = text
                return ""
        if self._phase == "reasoning":
            if self._closer not in text:
                passed, self._held = (
                    (text, "") if is_final else split_unfinished(text, [self._closer])
                )
                return passed
            thought, closer, text = text.partition(self._closer)
            if closer in self._stops:  # the caller wants the reasoning alone
                self.stopped = True
                return thought
            passed, self._phase = thought + closer, "gap"
        if self._phase == "gap":  # the white space after the reasoning is no part of the answer
            passed, text = passed + text[: len(text) - len(text.lstrip())], text.lstrip()
            self._phase = "answer" if text else "gap"
        if ends := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return passed + text[: min(ends)]
        text, self._held = (text, "") if is_final else split_unfinished(text, self._stops)
        return passed + text


def split_unfinished(text: str, markers: Sequence[str]) -> tuple[str, str]:
    """Splits off an end that may yet grow into one of the markers."""
    starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    safe = next((i for i in starts if any(m.startswith(text[i:]) for m in markers)), len(text))
    return text[:safe], text[safe:]
