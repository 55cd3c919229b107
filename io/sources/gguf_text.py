"""A GGUF file's tokenizer, chat template and stop tokens."""

from dataclasses import replace
from typing import Annotated

import msgspec
from gguf import TokenType
from msgspec import Meta, Struct

from spmd.io.errors import UserError
from spmd.io.sources.gguf_header import Metadata
from spmd.io.sources.source import Text
from spmd.io.sources.text_files import sampling_defaults
from spmd.io.spec import TextSpec
from spmd.io.text.vocabulary import Splitting, Vocabulary

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _MARKS, _SPACES])
QWEN2 = "|".join([_WORDS, r"\p{N}", _MARKS, _SPACES])
TEKKEN = "|".join([_CASED_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])

# A file only names its pre-tokenizer.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        ("llama-bpe", "llama3", "llama-v3"): Splitting((LLAMA3,), whole_words=True, adds_bos=True),
        ("smaug-bpe", "dbrx"): Splitting((LLAMA3,)),
        ("qwen2", "deepseek-r1-qwen"): Splitting((QWEN2,), composes=True),
        ("refact", "smollm", "starcoder"): Splitting((r"\p{N}", GPT2)),
        ("gpt-2",): Splitting((GPT2,)),
        ("tekken",): Splitting((TEKKEN,), whole_words=True, adds_bos=True),
    }.items()
    for name in names
}
# A file names one end token, but a chat model may end its turn with another.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>", "</s>")
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING_KEYS |= {"repetition_penalty": "penalty_repeat"}
Id = Annotated[int, Meta(ge=0)] | None


class _Keys(Struct):
    """Those under `tokenizer.ggml.`"""

    model: str
    tokens: list[str]
    pre: str | None = None
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: Id = None
    eos_token_id: Id = None
    eot_token_id: Id = None
    eom_token_id: Id = None
    add_bos_token: bool | None = None
    add_space_prefix: bool = True
    chat_template: str | None = msgspec.field(default=None, name="tokenizer.chat_template")

    @property
    def ends(self) -> set[int]:
        ids = (self.eos_token_id, self.eot_token_id, self.eom_token_id)
        return {id for id in ids if id is not None}


def gguf_text(metadata: Metadata, given: Text | None = None) -> Text:
    """`given` is the user's tokenizer, which takes the place of the file's."""
    if "tokenizer.ggml.tokens" not in metadata:
        if given:
            return given
        raise UserError("it holds no tokenizer; give one with --tokenizer")
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    keys = msgspec.convert(fields, _Keys)
    vocabulary = _vocabulary(keys)
    pieces, ids = (
        vocabulary.pieces,
        {"bos_token": keys.bos_token_id, "eos_token": keys.eos_token_id},
    )
    named = {name: pieces[id] for name, id in ids.items() if id is not None}
    stops = {*keys.ends, *(id for id in vocabulary.special if pieces[id] in TURN_ENDS)}
    sampling = {ours: fields.get(f"general.sampling.{key}") for ours, key in SAMPLING_KEYS.items()}
    spec = TextSpec(keys.chat_template, named, tuple(sorted(stops)), sampling_defaults(sampling))
    return given.completed_by(spec) if given else Text(_tokenizer_json(keys, vocabulary), spec)


def _vocabulary(keys: _Keys) -> Vocabulary:
    kinds = keys.token_type or [TokenType.NORMAL] * len(keys.tokens)
    if len(kinds) != len(keys.tokens):
        raise ValueError(f"it has {len(kinds)} token types for {len(keys.tokens)} tokens")
    # Fillers for the embedding's spare rows are left out, so that they are never sampled.
    count = max((id + 1 for id, kind in enumerate(kinds) if kind != TokenType.UNUSED), default=0)
    named = {id for id in (keys.bos_token_id, *keys.ends) if id is not None}
    if any(id >= count for id in named):
        raise ValueError("a special token's id is outside the vocabulary")

    def of_type(*wanted: TokenType) -> set[int]:
        return {id for id, kind in enumerate(kinds) if kind in wanted}

    special = of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    special |= {id for id in named if keys.tokens[id].startswith("<")}  # often mistyped
    added = of_type(TokenType.USER_DEFINED) - special
    return Vocabulary(keys.tokens[:count], special, added, keys.bos_token_id)


def _tokenizer_json(keys: _Keys, vocabulary: Vocabulary) -> str:
    splitting = Splitting(adds_bos=True) if keys.model == "llama" else _splitting(keys)
    if not (splitting.adds_bos if keys.add_bos_token is None else keys.add_bos_token):
        vocabulary = replace(vocabulary, bos=None)
    if keys.model == "llama":
        return vocabulary.sentencepiece(keys.scores, keys.add_space_prefix)
    return vocabulary.byte_level([merge.partition(" ")[::2] for merge in keys.merges], splitting)


def _splitting(keys: _Keys) -> Splitting:
    fix = "give the model's own tokenizer with --tokenizer"
    if keys.model != "gpt2":
        raise UserError(f"tokenizer model {keys.model!r:.40} is not supported; {fix}")
    if keys.pre is None:
        raise UserError(f"it names no pre-tokenizer, and a guess would change token ids; {fix}")
    if keys.pre not in SPLITTINGS:
        raise UserError(f"pre-tokenizer {keys.pre!r:.40} is not supported; {fix}")
    return SPLITTINGS[keys.pre]
