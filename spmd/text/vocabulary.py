"""Building a tokenizer from the bare vocabulary that a GGUF or .t file holds."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from spmd.text.pre_tokenizer import PreTokenizer

type Merges = list[tuple[str, str]]
# Where SentencePiece adds a space: at the start of the text, also after each special token, or
# nowhere. Only "legacy" adds one where there is a space already.
PrependScheme = Literal["first", "always", "legacy", "never"]
MAX_PIECE_LENGTH = 1024
# GPT-2's alphabet: a printable byte is its own letter, and the others are numbered from 256.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
ALPHABET = {byte: 256 + n for n, byte in enumerate(_UNPRINTABLE)}
# Gemma 4's control tokens, which llama.cpp's converter leaves as text for its parser to see.
GEMMA_MARKS = r"<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>"


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[str]
    special: Collection[int]  # control tokens, which decode to nothing
    added: Collection[int]  # ordinary text, but matched whole before merging
    bos: int | None  # if texts start with it

    def byte_level(self, merges: Merges, pre_tokenizer: PreTokenizer) -> str:
        """Returns a byte-level BPE's tokenizer.json. Pieces are in GPT-2's alphabet for bytes."""
        steps: list[pre_tokenizers.PreTokenizer] = [
            *(
                pre_tokenizers.Split(Regex(pattern), "isolated")
                for pattern in pre_tokenizer.patterns
            ),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
        tokenizer = self._bpe(merges, ignore_merges=pre_tokenizer.ignore_merges)
        if pre_tokenizer.nfc:
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        return self._finish(tokenizer)

    def sentencepiece(self, merges: Merges, scheme: PrependScheme) -> str:
        """Returns the tokenizer.json of a SentencePiece BPE, with byte fallback."""
        tokenizer = self._bpe(merges, byte_fallback=True)
        set_prepend_scheme(tokenizer, scheme)
        return self._finish(tokenizer)

    def usual_prepend_scheme(self, template: str | None) -> PrependScheme:
        """Returns the scheme for a file that names none. Mistral's templates write the spaces."""
        text = template or ""
        has_spaced_marker = re.search(r"""['"}] \[INST]""", text) or text.startswith("mistral-")
        return "first" if "[INST]" in self.pieces or has_spaced_marker else "legacy"

    @property
    def added_tokens(self) -> dict[int, str]:
        """The tokens that are matched whole, special or not, by id."""
        return {id: self.pieces[id] for id in (*self.special, *self.added)}

    def merges_by_score(self, scores: Sequence[float]) -> Merges:
        """Returns every way to join two pieces into a third, the best-scoring result first."""
        if (
            len(scores) < len(self.pieces)
            or max(map(len, self.pieces), default=0) > MAX_PIECE_LENGTH
        ):
            raise ValueError("its vocabulary is damaged")
        whole = {*self.special, *self.added}
        plain = {piece: scores[id] for id, piece in enumerate(self.pieces) if id not in whole}
        return [
            (piece[:cut], piece[cut:])
            for piece in sorted(plain, key=lambda piece: -plain[piece])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in plain and piece[cut:] in plain
        ]

    def merges_by_id(self) -> Merges:
        """The same for tiktoken, where the lowest id is joined first."""
        return self.merges_by_score(range(0, -len(self.pieces), -1))

    def _bpe(
        self, merges: Merges, ignore_merges: bool = False, byte_fallback: bool = False
    ) -> Tokenizer:
        ids: dict[str, int] = {}
        for id, piece in enumerate(self.pieces):
            ids[piece if piece not in ids else f"<duplicate {id}>"] = id
        for left, right in merges:
            if not (left in ids and right in ids and left + right in ids):
                raise ValueError(f"the merge of {left!r:.40} and {right!r:.40} has no token")
        return Tokenizer(
            models.BPE(ids, merges, ignore_merges=ignore_merges, byte_fallback=byte_fallback)
        )

    def _finish(self, tokenizer: Tokenizer) -> str:
        for ids, special in ((self.special, True), (self.added, False)):
            tokens = [
                AddedToken(self.pieces[id], special=special, normalized=False) for id in sorted(ids)
            ]
            tokenizer.add_tokens(tokens)
        if self.bos is not None:
            set_bos(tokenizer, self.bos)
        return str(tokenizer.to_str())


def byte_level_piece(token: bytes) -> str:
    return token.decode("latin-1").translate(ALPHABET)


def looks_special(token: str) -> bool:
    """Whether an added token is a control token whatever its flag, much as in llama.cpp."""
    return bool(
        re.fullmatch(rf"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>|{GEMMA_MARKS}", token)
    )


def set_bos(tokenizer: Tokenizer, id: int) -> None:
    bos = {"id": "bos", "ids": [id], "tokens": [tokenizer.id_to_token(id)]}
    tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])


def set_prepend_scheme(tokenizer: Tokenizer, scheme: PrependScheme) -> None:
    """Sets how a SentencePiece tokenizer writes and reads spaces."""
    if scheme == "legacy":
        steps = [normalizers.Replace(" ", "▁"), normalizers.Prepend("▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if scheme != "never":
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.decoder = decoders.Sequence(decoding)
