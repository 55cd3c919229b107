"""What the Responses API and Anthropic's Messages share: an answer as a list of typed blocks."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from spmd.protocol.completions import Json, server_sent_event
from spmd.protocol.errors import ApiError
from spmd.protocol.outputs import FinishInfo, RequestOutput
from spmd.protocol.request_parser import ParsedRequest


@dataclass
class Block:
    kind: Literal["reasoning", "content", "call"]
    index: int
    name: str = ""  # of a call's function
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockBuilder:
    """Follows a chat's one choice. A subclass writes its API's events and its response."""

    def __init__(self, parsed: ParsedRequest, model: str) -> None:
        assert parsed.parser
        self._parser, self._choice = parsed.parser(), parsed.choices[0]
        self._model, self._id = model, secrets.token_hex(12)
        self._blocks: list[Block] = []
        self._done: FinishInfo | None = None
        self._has_begun = False

    @property
    def is_done(self) -> bool:
        return self._done is not None

    def events(self, outputs: dict[int, RequestOutput]) -> bytes:
        return b"".join(map(self._encode, self._advance(outputs)))

    def error_event(self, error: ApiError) -> bytes:
        return self._encode(self._failed(error))

    def response(self, outputs: dict[int, RequestOutput]) -> Json:
        list(self._advance(outputs))
        return self._response()

    def _advance(self, outputs: dict[int, RequestOutput]) -> Iterator[Json]:
        self._choice.check_grammar()
        if not self._has_begun:
            self._has_begun = True
            yield from self._begin()
        blocks, output = self._blocks, outputs.get(0, RequestOutput())
        for kind, text in self._parser.feed(output.text.decode(), bool(output.finish)):
            is_same = kind != "call" and bool(blocks) and blocks[-1].kind == kind
            if kind != "arguments" and text and not is_same:
                yield from self._stop(blocks[-1]) if blocks else ()
                blocks.append(Block(kind, len(blocks), text if kind == "call" else ""))
                yield from self._start(blocks[-1])
            if kind != "call" and text:
                blocks[-1].pieces.append(text)
                yield self._delta(blocks[-1], text)
        if output.finish:
            self._done = output.finish
            yield from self._stop(blocks[-1]) if blocks else ()
            yield from self._end()

    def _encode(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), server_sent_event(event))

    def _begin(self) -> list[Json]:
        raise NotImplementedError

    def _start(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def _delta(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def _stop(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def _end(self) -> list[Json]:
        raise NotImplementedError

    def _failed(self, error: ApiError) -> Json:
        raise NotImplementedError

    def _response(self) -> Json:
        raise NotImplementedError
