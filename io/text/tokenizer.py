"""Text to token ids and back."""

import re
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property

import tokenizers

Message = dict[str, str]


class Tokenizer:
    def __init__(self, tokenizer_json: str) -> None:
        self._json = tokenizer_json
        self._inner = self._load()
        added = self._inner.get_added_tokens_decoder()
        self._special = {id: token for id, token in added.items() if token.special}
        self._special_ids = {token.content: id for id, token in self._special.items()}
        self._nonce = f"\ue000{secrets.token_hex(8)}"

    @cached_property
    def size(self) -> int:
        """Ids from here up have no text."""
        inner = self._inner
        return int(max([inner.get_vocab_size(False) - 1, *inner.get_added_tokens_decoder()])) + 1

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        """Special-token strings become those tokens, and a BOS in the text is not doubled."""
        ids: list[int] = self._inner.encode(text, add_special_tokens=False).ids
        return self._with_bos(ids) if add_bos else ids

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    @cached_property
    def _bos(self) -> list[int]:
        """What the tokenizer puts before a text."""
        sample = self._inner.encode("a")
        return list(sample.ids[: [*sample.special_tokens_mask, 0].index(0)])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=True))

    def encode_chat(
        self, messages: Sequence[Message], render: Callable[[Sequence[Message]], str]
    ) -> list[int]:
        """Special-token strings become tokens where the template wrote them, and only there."""
        aliases = {content: self._alias(id) for content, id in self._special_ids.items()}
        hidden = [{key: _replace(text, aliases) for key, text in each.items()} for each in messages]
        rendered = render(hidden)
        if self._nonce not in rendered:
            return self.encode(rendered)
        # Swap the two kinds, for a tokenizer that knows only the aliases as special.
        swapped = _replace(rendered, aliases | {alias: text for text, alias in aliases.items()})
        literal, real_ids = self._literal
        ids = literal.encode(swapped, add_special_tokens=False).ids
        return self._with_bos([real_ids.get(id, id) for id in ids])

    def _load(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._json)
        tokenizer.no_truncation()  # some checkpoints were saved with their training settings
        tokenizer.no_padding()
        return tokenizer

    def _alias(self, id: int) -> str:
        return f"{self._nonce}:{id}\ue001"

    @cached_property
    def _literal(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(id), lstrip=like.lstrip, rstrip=like.rstrip, normalized=False
                )
                for id, like in self._special.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._alias(id)): id for id in self._special}


def _replace(text: str, replacements: dict[str, str]) -> str:
    """In one pass, the longest match first."""
    if not replacements:
        return text
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(pattern, lambda match: replacements[match[0]], text)
