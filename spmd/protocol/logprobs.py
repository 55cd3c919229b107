"""Log-probabilities in OpenAI's and vLLM's shapes, encoded a token at a time to save memory."""

import codecs
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate, chain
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

    def for_completion(self, samples: list[Sample], offsets: list[int]) -> dict[str, Any]:
        """An echoed prompt's first token has no logprob, and gets nulls."""
        tops = (None if each.logprob is None else self._by_name(each) for each in samples)
        return {
            "tokens": [self._name(each.token) for each in samples],
            "token_logprobs": [each.logprob for each in samples],
            "top_logprobs": _json_array(tops),
            "text_offset": offsets,
        }

    def for_prompt(self, samples: list[Sample]) -> msgspec.Raw:
        """Returns vLLM's `prompt_logprobs`, given the samples of all tokens but the first."""
        return _json_array(chain([None], map(self._by_id, samples)))

    def offsets_in(self, text: str, tokens: list[int]) -> list[int]:
        """Returns where each token begins in the text that they stand for.

        The text may lack special tokens, and the space that SentencePiece puts before a word.
        """
        decoder, offsets, at = codecs.getincrementaldecoder("utf-8")("replace"), [], 0
        for token in tokens:
            offsets.append(at)
            piece = decoder.decode(self._bytes(token))
            spellings = piece, piece.removeprefix(" "), ""
            at += next(len(each) for each in spellings if text.startswith(each, at))
        return offsets

    def _by_id(self, sample: Sample) -> dict[int, dict[str, Any]]:
        """A token has a rank only if it is among the top ones."""
        ranks = {token: n for n, (token, _) in enumerate(sample.top_logprobs, 1)}
        logprobs = {sample.token: sample.logprob} | dict(sample.top_logprobs)
        return {
            token: {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": self._name(token),
            }
            for token, logprob in logprobs.items()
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


def text_offsets(tokens: list[TokenOutput], first: int) -> list[int]:
    return list(accumulate((len(each.text) for each in tokens), initial=first))[:-1]


def _json_array(items: Iterable[object]) -> msgspec.Raw:
    data, encoder = bytearray(b"["), msgspec.json.Encoder()
    for n, item in enumerate(items):
        data += b"," * bool(n)
        encoder.encode_into(item, data, -1)
    data += b"]"
    return msgspec.Raw(data)
