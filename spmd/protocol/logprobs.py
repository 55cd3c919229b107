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

    def for_chat(self, tokens: list[TokenOutput]) -> dict[str, Any]:
        entries = (
            self._entry(sample.token, sample.logprob)
            | {"top_logprobs": [self._entry(*each) for each in sample.top_logprobs]}
            for sample, *_ in tokens
        )
        return {"content": _json_array(entries)}

    def for_completion(self, tokens: list[TokenOutput], offset: int) -> dict[str, Any]:
        offsets = accumulate((len(each.text) for each in tokens), initial=offset)
        return {
            "tokens": [self._name(each.sample.token) for each in tokens],
            "token_logprobs": [each.sample.logprob for each in tokens],
            "top_logprobs": _json_array(self._by_name(each.sample) for each in tokens),
            "text_offset": list(offsets)[:-1],
        }

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}

    def _by_name(self, sample: Sample) -> dict[str, float]:
        """Returns the top logprobs by token text, or by id where two tokens have the same text.

        SentencePiece has some characters twice: as a piece, and as a byte.
        """
        found: dict[str, float] = {}
        for token, logprob in sample.top_logprobs:
            name = self._name(token)
            found[f"token_id:{token}" if name in found else name] = logprob
        return found

    def _name(self, token: int) -> str:
        """Returns a token's text. Bytes that are not whole UTF-8 are escaped, as OpenAI does."""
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
