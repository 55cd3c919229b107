"""distributed-llama's .t file: each token's bytes and score, with no merges or splitting rule."""

import re
from pathlib import Path

from spmd.io.sources.cursor import Cursor, items, opened
from spmd.io.sources.dllama_model import read_pairs
from spmd.io.sources.source import Text
from spmd.io.spec import SamplingDefaults, TextSpec
from spmd.io.text.vocabulary import Splitting, Vocabulary

MAGIC, OLD_MAGIC = 0x567124, 0x567123
VERSION, SIZE, LONGEST, BOS, EOS, PAD, CHAT_EOS, TEMPLATE_BYTES, SKIP, EOS_COUNT, ADD_BOS = range(
    11
)
ALL_BYTES = [bytes([byte]) for byte in range(256)]
# GPT-2's alphabet: a printable byte is its own letter, and the others are numbered from 256.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
ALPHABET = {byte: 256 + n for n, byte in enumerate(_UNPRINTABLE)}


def read_dllama_text(path: Path) -> Text:
    with opened(path, "distributed-llama tokenizer") as cursor:
        header = _read_header(cursor)
        cursor.take(header.get(SKIP, 0))
        template = cursor.take(header.get(TEMPLATE_BYTES, 0)).decode() or None
        ends = [header[key] for key in (EOS, CHAT_EOS) if header.get(key, -1) >= 0]
        ends += cursor.numbers("i", header.get(EOS_COUNT, 0))
        scores, tokens = [], []
        for _ in items(header.get(SIZE, -1)):
            scores.append(cursor.number("f"))
            tokens.append(cursor.take(cursor.number("I")))
        bos = header.get(BOS, -1)
        if cursor.position != cursor.size or not all(0 <= id < len(tokens) for id in (bos, *ends)):
            raise ValueError("its header does not match its tokens")

        first = bos if header.get(ADD_BOS, 1) else None
        start = next((n for n in range(len(tokens)) if tokens[n : n + 2] == ALL_BYTES[:2]), 0)
        if tokens[start : start + 256] == ALL_BYTES:
            vocabulary = _sentencepiece(tokens, start, first)
            tokenizer_json = vocabulary.sentencepiece(scores)
        else:
            vocabulary = _byte_level(tokens, bos, ends, first)
            tokenizer_json = vocabulary.byte_level(vocabulary.merges_by_score(scores), Splitting())
        ids = dict(zip(("bos_token", "eos_token"), (bos, *ends), strict=False))
        named = {name: vocabulary.pieces[id] for name, id in ids.items()}
        return Text(
            tokenizer_json, TextSpec(template, named, tuple(sorted({*ends})), SamplingDefaults())
        )


def _read_header(cursor: Cursor) -> dict[int, int]:
    magic = cursor.number("i")
    if magic == OLD_MAGIC:
        return dict(zip((SIZE, LONGEST, BOS, EOS, PAD), cursor.numbers("i", 5), strict=True))
    if magic != MAGIC:
        raise ValueError("its magic number is wrong")
    header = read_pairs(cursor)
    if header.get(VERSION) != 1 or not all(VERSION <= key <= ADD_BOS for key in header):
        raise ValueError("its header is of an unknown version")
    return header


def _sentencepiece(tokens: list[bytes], first_byte: int, bos: int | None) -> Vocabulary:
    """Such a vocabulary has its control tokens, then every byte in order, then its pieces."""
    pieces = [token.decode(errors="replace").replace(" ", "▁") for token in tokens]
    pieces[first_byte : first_byte + 256] = [f"<0x{byte:02X}>" for byte in range(256)]
    return Vocabulary(pieces, range(first_byte), (), bos)


def _byte_level(tokens: list[bytes], bos: int, ends: list[int], first: int | None) -> Vocabulary:
    """Added tokens are not marked. They run from BOS to the end, or else precede the bytes."""
    first_byte = next((id for id, token in enumerate(tokens) if len(token) == 1), 0)
    last_byte = max((id for id, token in enumerate(tokens) if len(token) == 1), default=0)
    whole = {*range(first_byte), *(range(bos, len(tokens)) if bos > last_byte else ()), bos, *ends}
    pieces = [
        token.decode() if id in whole else token.decode("latin-1").translate(ALPHABET)
        for id, token in enumerate(tokens)
    ]
    special = {id for id in whole if re.fullmatch(r"<\|.*\|>", pieces[id])} | {bos, *ends}
    return Vocabulary(pieces, special, whole - special, first)
