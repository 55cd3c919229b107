"""Text to token ids and back."""

import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

type Message = dict[str, str]

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a batch of one needs no threads


class Verbatim(str):
    """Text whose special-token strings are meant as those tokens."""


class Tokenizer:
    """A tokenizer.json, with a guard against special tokens in users' messages.

    A message that contains "<|im_end|>" must not end the turn. So `hide` replaces such strings with
    random aliases before the chat template runs, and `encode_chat` encodes them as text.
    """

    def __init__(self, tokenizer_json: str) -> None:
        self.json = tokenizer_json
        self._inner = self._load()
        added = self._inner.get_added_tokens_decoder()
        self._special_flags = {id: token for id, token in added.items() if token.special}
        self.special_tokens = {id: token.content for id, token in self._special_flags.items()}
        self._nonce = f"\ue000{secrets.token_hex(8)}"
        aliases = {text: self._alias(id) for id, text in self.special_tokens.items()}
        self._hide = _replacer(aliases)
        self._swap = _replacer(aliases | {alias: text for text, alias in aliases.items()})

    @cached_property
    def size(self) -> int:
        """The vocabulary size. The model's embedding may have more rows, which have no text."""
        inner = self._inner
        return int(max([inner.get_vocab_size(False) - 1, *inner.get_added_tokens_decoder()])) + 1

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        """Special-token strings become those tokens, and a BOS in the text is not doubled."""
        ids = _encode(self._inner, text)
        return self._with_bos(ids) if add_bos else ids

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    @cached_property
    def _bos(self) -> list[int]:
        """The ids that the tokenizer puts before every text."""
        sample = self._inner.encode("a")
        return list(sample.ids[: [*sample.special_tokens_mask, 0].index(0)])

    def id_of(self, token: str) -> int | None:
        id: int | None = self._inner.token_to_id(token)
        return id

    def decode(self, ids: Sequence[int], keeps_special: bool = False) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=not keeps_special))

    def hide(self, value: Any) -> Any:
        """Returns a template's input with an alias in place of each special-token string."""
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.hide, value))
        is_plain = isinstance(value, str) and not isinstance(value, Verbatim)
        return self._hide(value) if is_plain else value

    def encode_chat(self, rendered: str) -> list[int]:
        """Encodes a template's output. Only the template's own text gives special tokens."""
        if self._nonce not in rendered:
            return self.encode(rendered)
        # The template's special tokens become aliases, and the user's become plain text again.
        tokenizer, real_ids = self._alias_tokenizer
        ids = _encode(tokenizer, self._swap(rendered))
        return self._with_bos([real_ids.get(id, id) for id in ids])

    def _load(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self.json)
        tokenizer.no_truncation()  # some checkpoints were saved with their training settings
        tokenizer.no_padding()
        return tokenizer

    def _alias(self, id: int) -> str:
        return f"{self._nonce}:{id}\ue001"

    @cached_property
    def _alias_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer whose only special tokens are the aliases, and each alias's real id.

        It needs a second parse of the JSON, so it is made only once a message calls for it.
        """
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for id, token in self._special_flags.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._alias(id)): id for id in self._special_flags}


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    """Encodes a batch of one, since the batch call releases the GIL."""
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _replacer(replacements: dict[str, str]) -> Callable[[str], str]:
    """Returns a function that makes all the replacements in one pass, longest match first."""
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)"
    return lambda text: re.sub(pattern, lambda match: replacements[match[0]], text)
