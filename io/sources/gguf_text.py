"""A GGUF file's tokenizer, chat template and stop tokens."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from gguf import TokenType
from msgspec import Meta, Struct

from spmd.errors import UserError
from spmd.io.sources.generation import end_token_ids, sampling_defaults
from spmd.io.sources.gguf_header import Metadata, keys_under
from spmd.io.sources.source import TextAssets
from spmd.text.pre_tokenizer import PRE_TOKENIZERS, PreTokenizer
from spmd.text.spec import SamplingDefaults, TextSpec
from spmd.text.template import join_templates
from spmd.text.vocabulary import PrependScheme, Vocabulary, looks_special

TOKENIZER_FIX = "give the model's own tokenizer with --tokenizer"
# Keys under `tokenizer.ggml.` that are supported only while they are false or empty.
MUST_BE_OFF = (
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "dna_auto_tags",
)
# Keys that affect no prompt and no output. A prompt is to be continued, so it never gets an EOS.
IGNORED_KEYS = (
    *(
        f"add_{name}_token"
        for name in ("eos", "sep", "seperator", "unknown", "padding", "mask", "cls")
    ),
    *("clean_spaces", "token_type_count", "suppress_tokens"),
)
Id = Annotated[int, Meta(ge=0)] | None


class _Keys(Struct):
    """The keys under `tokenizer.ggml.` that are read."""

    model: str
    tokens: list[str]
    pre: str | None = None
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: Id = None
    eos_token_id: Id = None
    eos_token_ids: list[Annotated[int, Meta(ge=0)]] = []  # from Ollama's converter
    eot_token_id: Id = None
    eom_token_id: Id = None
    unknown_token_id: Id = None
    padding_token_id: Id = None
    seperator_token_id: Id = None  # as GGUF spells it
    mask_token_id: Id = None
    fim_pad_token_id: Id = None
    fim_rep_token_id: Id = None
    fim_sep_token_id: Id = None
    add_bos_token: bool | None = None
    add_space_prefix: bool | None = None
    nfc: bool | None = msgspec.field(default=None, name="normalizer.nfc")
    prepend_scheme: Literal["first", "always", "never"] | None = msgspec.field(
        default=None, name="metaspace.prepend_scheme"
    )

    @property
    def stop_ids(self) -> set[int]:
        turns = (self.eos_token_id, self.eot_token_id, self.eom_token_id, *self.eos_token_ids)
        files = (self.fim_pad_token_id, self.fim_rep_token_id, self.fim_sep_token_id)
        return {id for id in (*turns, *files) if id is not None}

    @property
    def named_tokens(self) -> dict[str, str]:
        ids = {
            "bos_token": self.bos_token_id,
            "eos_token": self.eos_token_id,
            "unk_token": self.unknown_token_id,
            "pad_token": self.padding_token_id,
            "sep_token": self.seperator_token_id,
            "mask_token": self.mask_token_id,
        }
        count = len(self.tokens)  # old files write -1, unsigned, for no padding token
        return {name: self.tokens[id] for name, id in ids.items() if id is not None and id < count}


def gguf_text(metadata: Metadata, given: TextAssets | None = None) -> TextAssets:
    """Returns the file's tokenizer and text settings. A `given` tokenizer replaces the file's."""
    fields, template = keys_under(metadata, "tokenizer.ggml."), _template(metadata)
    if "tokens" not in fields:
        if given:
            return given.completed_by(TextSpec(template, {}, (), _sampling(metadata)))
        raise UserError("it holds no tokenizer; give one with --tokenizer")
    keys = msgspec.convert(fields, _Keys)
    if metadata.get("general.architecture") == "gemma3" and keys.model == "llama":
        _mend_gemma_3(keys)
    vocabulary = _vocabulary(keys)
    stops = keys.stop_ids | end_token_ids(vocabulary.added_tokens)
    spec = TextSpec(template, keys.named_tokens, tuple(sorted(stops)), _sampling(metadata))
    if given:
        return given.completed_by(spec)
    _check_keys(fields)
    if keys.pre == "refact" and _is_granite_3_1_or_later(metadata):
        keys.pre = "gpt-2"  # the converter mistakes it for a rule that also splits off digits
    return TextAssets(_tokenizer_json(keys, vocabulary, template), spec)


def _mend_gemma_3(keys: _Keys) -> None:
    """Google's QAT files lack `add_space_prefix`, and give added tags the ordinary type."""
    keys.add_space_prefix = bool(keys.add_space_prefix)
    listed = zip(keys.tokens, keys.token_type, keys.scores, strict=False)
    for id, (piece, kind, score) in enumerate(listed):
        if kind == TokenType.NORMAL and score == 0 and re.fullmatch(r"<[\w/]+>", piece):
            is_control = piece.startswith(("<start_of_", "<end_of_"))
            keys.token_type[id] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def _is_granite_3_1_or_later(metadata: Metadata) -> bool:
    """Granite 3.0 has the same vocabulary, and is told by its short context."""
    lengths = (metadata.get(f"{name}.context_length") for name in ("granite", "granitemoe"))
    return any(length not in (None, 4096) for length in lengths)


def _check_keys(fields: Metadata) -> None:
    known = {*_Keys.__struct_encode_fields__, *IGNORED_KEYS}
    for key, value in fields.items():
        is_off = key in MUST_BE_OFF and not value
        if not (key in known or is_off or key.endswith(("_token_id", "_token_ids"))):
            raise UserError(f"tokenizer.ggml.{key:.60} is not supported; {TOKENIZER_FIX}")


def _template(metadata: Metadata) -> str | None:
    templates = keys_under(metadata, "tokenizer.chat_template.")
    if default := metadata.get("tokenizer.chat_template"):
        templates["default"] = default
    return join_templates(msgspec.convert(templates, dict[str, str]))


def _sampling(metadata: Metadata) -> SamplingDefaults:
    def as_written(value: Any) -> Any:
        """Undoes f32 rounding, which turns a generation config's 0.6 into 0.60000002."""
        return float(str(np.float32(value))) if isinstance(value, float) else value

    given = keys_under(metadata, "general.sampling.")
    settings = {key: as_written(value) for key, value in given.items()}
    settings["temperature"] = settings.get("temp")
    settings["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    return sampling_defaults(settings, "remove that key with gguf-new-metadata")


def _vocabulary(keys: _Keys) -> Vocabulary:
    kinds = keys.token_type or [TokenType.NORMAL] * len(keys.tokens)
    if len(kinds) != len(keys.tokens):
        raise ValueError(f"it has {len(kinds)} token types for {len(keys.tokens)} tokens")
    # Padding tokens for the embedding's spare rows are left out, so that they are never sampled.
    count = max((id + 1 for id, kind in enumerate(kinds) if kind != TokenType.UNUSED), default=0)
    named = {id for id in (keys.bos_token_id, *keys.stop_ids) if id is not None}
    if any(id >= count for id in named):
        raise ValueError("a special token's id is outside the vocabulary")

    def of_type(*wanted: TokenType) -> set[int]:
        return {id for id, kind in enumerate(kinds) if kind in wanted}

    special = of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    special |= {id for id in named if keys.tokens[id].startswith("<")}  # often not marked CONTROL
    added = of_type(TokenType.USER_DEFINED)
    # Older converters gave added tokens the wrong type, or that of ordinary ones.
    special |= {id for id in added if looks_special(keys.tokens[id])}
    pieces = keys.tokens[:count]
    whole = special | added
    special |= end_token_ids(
        {id: piece for id, piece in enumerate(pieces) if id in whole or piece.startswith("<|")}
    )
    if keys.pre == "kimi-k2":  # the converter marks all that Kimi adds, unlike its checkpoint
        added |= (tags := {id for id in special if pieces[id] in ("<think>", "</think>")})
        special -= tags
    return Vocabulary(pieces, special, added - special, keys.bos_token_id)


def _tokenizer_json(keys: _Keys, vocabulary: Vocabulary, template: str | None) -> str:
    merges = [merge.partition(" ")[::2] for merge in keys.merges]
    if keys.model == "gemma4":  # it needs its BOS, although its first files say otherwise
        return vocabulary.sentencepiece(merges, "never")
    pre_tokenizer = PreTokenizer(adds_bos=True) if keys.model == "llama" else _pre_tokenizer(keys)
    if not (pre_tokenizer.adds_bos if keys.add_bos_token is None else keys.add_bos_token):
        vocabulary = replace(vocabulary, bos=None)
    if keys.model == "llama":
        scheme = _prepend_scheme(keys, vocabulary, template)
        return vocabulary.sentencepiece(vocabulary.merges_by_score(keys.scores), scheme)
    if keys.pre == "kimi-k2":  # its files may have no merges, or lack some that tiktoken makes
        merges = vocabulary.merges_by_id()
    return vocabulary.byte_level(merges, pre_tokenizer)


def _prepend_scheme(keys: _Keys, vocabulary: Vocabulary, template: str | None) -> PrependScheme:
    if keys.nfc:
        raise UserError(f"tokenizer.ggml.normalizer.nfc is not supported here; {TOKENIZER_FIX}")
    if keys.add_space_prefix is False:
        return "never"
    if keys.add_space_prefix and keys.prepend_scheme == "never":
        return "first"
    return keys.prepend_scheme or vocabulary.usual_prepend_scheme(template)


def _pre_tokenizer(keys: _Keys) -> PreTokenizer:
    if keys.model != "gpt2":
        problem = f"tokenizer model {keys.model!r:.40} is not supported"
    elif keys.pre is None:
        problem = "it names no pre-tokenizer, and a guess would change token ids"
    elif keys.pre not in PRE_TOKENIZERS:
        problem = f"pre-tokenizer {keys.pre!r:.40} is not supported"
    elif keys.add_space_prefix or keys.prepend_scheme not in (None, "never"):
        problem = "add_space_prefix is not supported in a byte-level tokenizer"
    else:
        pre_tokenizer = PRE_TOKENIZERS[keys.pre]
        return pre_tokenizer if keys.nfc is None else pre_tokenizer._replace(nfc=keys.nfc)
    raise UserError(f"{problem}; {TOKENIZER_FIX}")
