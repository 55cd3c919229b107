"""Incremental detokenisation, which never shows half a character or a stop string."""

import re
from collections.abc import Mapping, Sequence

from spmd.text.answer_parser import AnswerParser
from spmd.text.dialects import CHANNEL, HARMONY_THINKING, MESSAGE, THINK, Thinking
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
        Channels become `<think>` tags, unless the caller asks for their markers.
        """
        self._channels = None
        if thinking and thinking.markers and not markers:
            self._channels, markers, thinking = ChannelsAsTags(thinking), thinking.markers, THINK
        stops = [stop for stop in stops if stop]
        thinking = thinking if stops else None
        searched = [*stops, thinking.opener, thinking.closer] if thinking else stops
        special = tokenizer.special_tokens
        # A hidden special token reaches the stop matcher as one placeholder character.
        hidden = [id for id in _contained_in(searched, special) if special[id] not in markers]
        placeholders = dict(zip(hidden, map(chr, SURROGATES), strict=False))
        visible = {id: text for id, text in special.items() if text in markers}
        self._special_texts = visible | placeholders
        self._drop_placeholders = dict.fromkeys(map(ord, placeholders.values()))

        def with_placeholders(text: str) -> str:
            for id, placeholder in placeholders.items():
                text = text.replace(special[id], placeholder)
            return text

        if thinking:
            opener, closer = with_placeholders(thinking.opener), with_placeholders(thinking.closer)
            thinking = thinking._replace(opener=opener, closer=closer)
        spellings = dict.fromkeys([*stops, *map(with_placeholders, stops)])
        self._stops = StopMatcher(list(spellings), thinking)
        self._tokenizer, self._window = tokenizer, list(context[-8:])
        while len(self._window) > 1 and tokenizer.decode(self._window).startswith(INCOMPLETE):
            del self._window[0]
        self._emitted = len(self._window)  # tokens of the window whose text has been returned

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the text."""
        return self._stops.found

    def push(self, token: int) -> str:
        """Returns the new text that this token completes, which may be none."""
        if token in self._tokenizer.special_tokens:
            text = self._special_texts.get(token, "")
            return text and self._shown(text)
        self._window.append(token)
        text = self._pending_text()
        may_wait = len(self._window) - self._emitted < MAX_PENDING
        if may_wait and (not text or text.endswith(INCOMPLETE)):
            return ""
        self._window = self._window[self._emitted :]
        self._emitted = len(self._window)
        return self._shown(text)

    def finish(self) -> str:
        """Returns the text that was held back, without a last character that is incomplete."""
        if self.stopped:
            return ""
        return self._shown(self._pending_text().rstrip(INCOMPLETE), is_final=True)

    def _shown(self, text: str, is_final: bool = False) -> str:
        text = self._channels.feed(text, is_final) if self._channels else text
        return self._stops.feed(text, is_final).translate(self._drop_placeholders)

    def _pending_text(self) -> str:
        before = self._tokenizer.decode(self._window[: self._emitted])
        text = self._tokenizer.decode(self._window)
        if text.startswith(before):
            return text[len(before) :]
        # One stray byte makes a byte-fallback decoder reject the whole run that it joins.
        return self._tokenizer.decode(self._window[self._emitted :])


class ChannelsAsTags:
    """Writes the reasoning of a model with channels as other models write theirs."""

    def __init__(self, thinking: Thinking) -> None:
        self._parser, self._is_reasoning = AnswerParser(thinking, None, {}), False

    def feed(self, text: str, is_final: bool) -> str:
        shown = ""
        for kind, piece in self._parser.feed(text, is_final):
            if self._is_reasoning != (kind == "reasoning"):
                shown += f"\n{THINK.closer}\n\n" if self._is_reasoning else f"{THINK.opener}\n"
                self._is_reasoning = not self._is_reasoning
            shown += piece
        return shown


def without_reasoning(text: str) -> str:
    """Returns the answer in what `ChannelsAsTags` wrote."""
    return re.sub(rf"(?s){THINK.opener}\n.*?(\n{THINK.closer}\n\n|\Z)", "", text)


class StopMatcher:
    """Passes text on up to the first stop string in the answer, which follows any reasoning."""

    def __init__(self, stops: Sequence[str], thinking: Thinking | None) -> None:
        self.found: str | None = None
        self._stops, self._held = stops, ""
        self._opener, closer, is_open, _ = thinking or Thinking("", "")
        self._closers = [closer]  # the answer follows the last of these
        if thinking == HARMONY_THINKING:
            self._closers, is_open = [f"{CHANNEL}final", MESSAGE], True
        self._phase = "reasoning" if is_open else "start" if thinking else "answer"

    def feed(self, text: str, is_final: bool = False) -> str:
        """Returns the text that is safe to show, and holds back what may begin a stop string."""
        text, passed = self._held + text, ""
        if self._phase == "start":
            if text.lstrip().startswith(self._opener):
                self._phase = "reasoning"
            elif is_final or not self._opener.startswith(text.lstrip()):
                self._phase = "answer"
            else:
                self._held = text
                return ""
        while self._phase == "reasoning":
            if self._closers[0] not in text:
                text, self._held = split_unfinished(text, [] if is_final else self._closers[:1])
                return passed + text
            reasoning, closer, text = text.partition(self._closers.pop(0))
            if closer in self._stops:  # the caller wants the reasoning alone
                self.found = closer
                return passed + reasoning
            passed += reasoning + closer
            self._phase = "reasoning" if self._closers else "gap"
        if self._phase == "gap":  # the white space after the reasoning is no part of the answer
            passed, text = passed + text[: len(text) - len(text.lstrip())], text.lstrip()
            self._phase = "answer" if text else "gap"
        if ends := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.found = min(ends)
            return passed + text[:end]
        text, self._held = (text, "") if is_final else split_unfinished(text, self._stops)
        return passed + text


def _contained_in(texts: Sequence[str], tokens: Mapping[int, str]) -> list[int]:
    """Returns the ids of the tokens that any of the texts spells out."""
    return sorted({id for text in texts for id, token in tokens.items() if token in text})


def split_unfinished(text: str, markers: Sequence[str]) -> tuple[str, str]:
    """Returns the text in two parts, of which the second may be the start of a marker."""
    starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    safe = next((i for i in starts if any(m.startswith(text[i:]) for m in markers)), len(text))
    return text[:safe], text[safe:]
