"""Log-probabilities in OpenAI's two shapes, encoded a token at a time to keep memory small."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec

from spmd.engine.request import TokenOutput
from spmd.sampling.sampler import Sample


class LogprobsWriter:
    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._bytes = lru_cache(4096)(token_bytes)

    def for_chat(self, pieces: list[TokenOutput]) -> dict[str, Any]:
        entries = (
            self._entry(drawn.token, drawn.logprob)
            | {"top_logprobs": [self._entry(*each) for each in drawn.likeliest]}
            for drawn, *_ in pieces
        )
        return {"content": _json_array(entries)}

    def for_completion(self, pieces: list[TokenOutput], offset: int) -> dict[str, Any]:
        offsets = accumulate((len(piece.text) for piece in pieces), initial=offset)
        return {
            "tokens": [self._name(piece.drawn.token) for piece in pieces],
            "token_logprobs": [piece.drawn.logprob for piece in pieces],
            "top_logprobs": _json_array(self._by_name(piece.drawn) for piece in pieces),
            "text_offset": list(offsets)[:-1],
        }

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    def _by_name(self, drawn: Sample) -> dict[str, float]:
        """SentencePiece spells some characters twice: as a piece, and as a byte."""
        found: dict[str, float] = {}
        for token, logprob in drawn.likeliest:
            name = self._name(token)
            found[f"token_id:{token}" if name in found else name] = logprob
        return found

    def _name(self, token: int) -> str:
        """Part of a character is written as OpenAI does, so that no two look alike."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


def _json_array(items: Iterable[object]) -> msgspec.Raw:
    data, encoder = bytearray(b"["), msgspec.json.Encoder()
    for n, item in enumerate(items):
        data += b"," * bool(n)
        encoder.encode_into(item, data, -1)
    data += b"]"
    return msgspec.Raw(data)
