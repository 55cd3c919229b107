"""A tokenizer_config.json, and the changes that it makes to the tokenizer.json beside it."""

import json
from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers, processors

from spmd.errors import UserError
from spmd.io.sources.generation import end_token_ids
from spmd.text.pre_tokenizer import TEKKEN
from spmd.text.vocabulary import looks_special, set_bos, set_prepend_scheme


class Token(Struct):
    content: str
    special: bool = False
    normalized: bool | None = None  # by default, unless it is special
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    def as_added(self) -> AddedToken:
        normalized = not self.special if self.normalized is None else self.normalized
        flags: dict[str, Any] = msgspec.structs.asdict(self) | {"normalized": normalized}
        return AddedToken(**flags)


class NamedTemplate(Struct):
    name: str
    template: str


class TokenizerConfig(Struct):
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None
    tokenizer_class: str = ""
    added_tokens_decoder: dict[int, Token] = {}
    additional_special_tokens: list[str | Token] = []
    extra_special_tokens: list[str | Token] | dict[str, str | Token] = []
    add_bos_token: bool = False
    add_prefix_space: bool | None = None
    split_special_tokens: bool = False
    fix_mistral_regex: bool = False
    named_tokens: dict[str, str] = {}  # not a key: `parse` collects bos_token and its like here

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> "TokenizerConfig":
        config = msgspec.convert(fields, cls, str_keys=True)
        named = {
            key: msgspec.convert(fields[key], str | Token)
            for key in ("bos_token", "eos_token", "unk_token", "pad_token", *fields)
            if key.endswith("_token") and isinstance(fields.get(key), str | dict)
        }
        if isinstance(config.extra_special_tokens, dict):
            named |= config.extra_special_tokens
        config.named_tokens = {name: _text(token) for name, token in named.items() if token}
        return config

    def apply(self, tokenizer: Tokenizer, model_type: object) -> None:
        """Makes the changes to `tokenizer` that transformers makes on loading it."""
        if self.split_special_tokens:
            raise UserError("split_special_tokens=True is not supported; remove that key")
        self._add_tokens(tokenizer)
        self._set_prefix_space(tokenizer)
        bos = tokenizer.token_to_id(self.named_tokens.get("bos_token", ""))
        if bos is not None and self._lacks_bos(tokenizer):
            set_bos(tokenizer, bos)
        is_mistral = model_type in ("mistral", "ministral")
        steps = tokenizer.pre_tokenizer
        if self.fix_mistral_regex and is_mistral and isinstance(steps, pre_tokenizers.Sequence):
            steps[0] = pre_tokenizers.Split(Regex(TEKKEN), "isolated")

    def _lacks_bos(self, tokenizer: Tokenizer) -> bool:
        """A post-processor has the last word, but Gemma 4's and DeepSeek's leave out their BOS."""
        if self.tokenizer_class.startswith("Gemma"):
            return True
        steps, is_llama = tokenizer.post_processor, self.tokenizer_class.startswith("Llama")
        is_silent = steps is None or (is_llama and isinstance(steps, processors.ByteLevel))
        return self.add_bos_token and is_silent

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        """Each call to `add_tokens` goes over all added tokens, and Gemma has thousands."""
        described = sorted(self.added_tokens_decoder.items())
        tokenizer.add_tokens([token.as_added() for _, token in described])
        for id, token in described:
            if (found := tokenizer.token_to_id(token.content)) != id:
                raise UserError(
                    f"added_tokens_decoder gives {token.content!r:.40} the id {id}, and "
                    f"tokenizer.json gives it {found}; use files from one revision of the model"
                )
        extra = self.extra_special_tokens
        listed = [*self.additional_special_tokens, *(extra if isinstance(extra, list) else ())]
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for text in (*self.named_tokens.values(), *map(_text, listed)):
            if text not in known and tokenizer.token_to_id(text) is not None:
                tokenizer.add_special_tokens([text])
        # llama.cpp also takes these for special, and so must we, to agree with the model's GGUF.
        added = tokenizer.get_added_tokens_decoder()
        ends = end_token_ids({id: token.content for id, token in added.items()})
        unmarked = [
            each
            for id, each in added.items()
            if not each.special and (id in ends or looks_special(each.content))
        ]
        for each in unmarked:
            each.special = True
        tokenizer.add_tokens(unmarked)

    def _set_prefix_space(self, tokenizer: Tokenizer) -> None:
        if self.add_prefix_space is None:
            return
        steps = (tokenizer.normalizer, tokenizer.pre_tokenizer)
        described = json.dumps([json.loads(step.__getstate__()) for step in steps if step])
        marks = ('"Prepend"', '"first"', '"always"', '"add_prefix_space": true')
        if self.add_prefix_space == any(mark in described for mark in marks):
            return
        if getattr(tokenizer.model, "byte_fallback", False) and "ByteLevel" not in described:
            set_prepend_scheme(tokenizer, "first" if self.add_prefix_space else "never")
        elif self.tokenizer_class.startswith(("GPT2", "Qwen2")):  # other classes ignore the key
            raise UserError(
                f"add_prefix_space={self.add_prefix_space} contradicts tokenizer.json; "
                "remove that key"
            )


def _text(token: str | Token) -> str:
    return token if isinstance(token, str) else token.content
