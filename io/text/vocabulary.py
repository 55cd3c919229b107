"""Building a tokenizer from the bare vocabulary that a GGUF or .t file holds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

Merges = list[tuple[str, str]]
LONGEST_PIECE = 1024


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text before it merges."""

    patterns: tuple[str, ...] = ()
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    composes: bool = False  # Unicode NFC comes first
    adds_bos: bool = False  # unless the file says otherwise


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[str]
    special: Collection[int]  # never text
    added: Collection[int]  # text, but matched whole before merging
    bos: int | None  # if texts start with it

    def byte_level(self, merges: Merges, splitting: Splitting) -> str:
        """A tokenizer.json. Pieces are in GPT-2's alphabet for bytes."""
        steps: list[pre_tokenizers.PreTokenizer] = [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
        tokenizer = self._bpe(merges, ignore_merges=splitting.whole_words)
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        return self._finish(tokenizer)

    def sentencepiece(self, scores: Sequence[float], space_first: bool = True) -> str:
        tokenizer = self._bpe(self.merges_by_score(scores), byte_fallback=True)
        cleaning: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
        decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if space_first:
            cleaning.append(normalizers.Prepend("▁"))
            decoding.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer = normalizers.Sequence(cleaning)
        tokenizer.decoder = decoders.Sequence(decoding)
        return self._finish(tokenizer)

    def merges_by_score(self, scores: Sequence[float]) -> Merges:
        """Every way to join two pieces into a third, the best-scoring result first."""
        if len(scores) < len(self.pieces) or max(map(len, self.pieces), default=0) > LONGEST_PIECE:
            raise ValueError("its vocabulary is damaged")
        whole = {*self.special, *self.added}
        plain = {piece: scores[id] for id, piece in enumerate(self.pieces) if id not in whole}
        return [
            (piece[:cut], piece[cut:])
            for piece in sorted(plain, key=lambda piece: -plain[piece])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in plain and piece[cut:] in plain
        ]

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
            bos = {"id": "bos", "ids": [self.bos], "tokens": [self.pieces[self.bos]]}
            tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
        return str(tokenizer.to_str())
