"""distributed-llama's .t file: each token's bytes and score, with no merges or splitting rule."""

from pathlib import Path

from spmd.errors import UserError
from spmd.io.sources.cursor import Cursor, items, opened
from spmd.io.sources.dllama_model import read_pairs
from spmd.io.sources.generation import end_token_ids
from spmd.io.sources.source import TextAssets
from spmd.text.pre_tokenizer import PRE_TOKENIZERS, PreTokenizer
from spmd.text.spec import SamplingDefaults, TextSpec
from spmd.text.vocabulary import Vocabulary, byte_level_piece, looks_special

MAGIC, OLD_MAGIC = 0x567124, 0x567123
# The header's keys.
VERSION, SIZE, LONGEST, BOS, EOS, PAD = range(6)
CHAT_EOS, TEMPLATE_BYTES, SKIP, EOS_COUNT, ADD_BOS = range(6, 11)
ALL_BYTES = [bytes([byte]) for byte in range(256)]
# Added tokens that identify a family. The first match wins, as many also have <|im_start|>.
FAMILY_TOKENS = {
    "llama-bpe": {"<|begin_of_text|>", "<|start_header_id|>", "<|reserved_special_token_9|>"},
    "tekken": {"[INST]"},
    "starcoder": {"<jupyter_start>"},
    "qwen2": {"<|im_start|>", "<|vision_start|>"},
}


def read_dllama_text(path: Path) -> TextAssets:
    with opened(path, "distributed-llama tokenizer") as cursor:
        header = _read_header(cursor)
        cursor.take(header.get(SKIP, 0))
        template = cursor.take(header.get(TEMPLATE_BYTES, 0)).decode() or None
        eos_ids = [header[key] for key in (EOS, CHAT_EOS) if header.get(key, -1) >= 0]
        eos_ids += cursor.numbers("i", header.get(EOS_COUNT, 0))
        scores, tokens = [], []
        for _ in items(header.get(SIZE, -1)):
            scores.append(cursor.number("f"))
            tokens.append(cursor.take(cursor.number("I")))
        bos = header.get(BOS, -1)
        if cursor.position != cursor.size or not all(
            0 <= id < len(tokens) for id in (bos, *eos_ids)
        ):
            raise ValueError("its header does not match its tokens")

        added_bos = bos if header.get(ADD_BOS, 1) else None
        start = next((n for n in range(len(tokens)) if tokens[n : n + 2] == ALL_BYTES[:2]), 0)
        # Tekken has the bytes in order too, but only SentencePiece repeats some as pieces.
        if tokens[start : start + 256] == ALL_BYTES and sum(len(t) == 1 for t in tokens) > 256:
            vocabulary = _sentencepiece(tokens, start, added_bos)
            tokenizer_json = vocabulary.sentencepiece(
                vocabulary.merges_by_score(scores), vocabulary.usual_prepend_scheme(template)
            )
        else:
            vocabulary = _byte_level(tokens, bos, eos_ids, added_bos)
            pre_tokenizer = _pre_tokenizer(path, vocabulary)
            tokenizer_json = vocabulary.byte_level(
                vocabulary.merges_by_score(scores), pre_tokenizer
            )
        ids = dict(zip(("bos_token", "eos_token"), (bos, *eos_ids), strict=False))
        named = {name: vocabulary.pieces[id] for name, id in ids.items()}
        stop_ids = tuple(sorted({*eos_ids, *end_token_ids(vocabulary.added_tokens)}))
        return TextAssets(tokenizer_json, TextSpec(template, named, stop_ids, SamplingDefaults()))


def _pre_tokenizer(path: Path, vocabulary: Vocabulary) -> PreTokenizer:
    added = set(vocabulary.added_tokens.values())
    family = next((name for name, marks in FAMILY_TOKENS.items() if marks & added), None)
    # Of these families, only Llama 3 keeps digits together.
    groups_digits = set(map(str, range(100, 1000))) <= set(vocabulary.pieces)
    if family is None or (groups_digits and family != "llama-bpe"):
        raise UserError(
            f"{path} has no rule for splitting text, and its vocabulary is of no known family; "
            "give the model's hub id or tokenizer.json as --tokenizer"
        )
    return PRE_TOKENIZERS[family]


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


def _byte_level(
    tokens: list[bytes], bos: int, eos_ids: list[int], added_bos: int | None
) -> Vocabulary:
    """Added tokens are not marked. They run from BOS to the end, or else precede the bytes."""
    first_byte = next((id for id, token in enumerate(tokens) if len(token) == 1), 0)
    last_byte = max((id for id, token in enumerate(tokens) if len(token) == 1), default=0)
    added = {
        *range(first_byte),
        *(range(bos, len(tokens)) if bos > last_byte else ()),
        bos,
        *eos_ids,
    }
    pieces = [
        token.decode() if id in added else byte_level_piece(token)
        for id, token in enumerate(tokens)
    ]
    special = {id for id in added if id < first_byte or looks_special(pieces[id])} | {bos, *eos_ids}
    return Vocabulary(pieces, special, added - special, added_bos)
