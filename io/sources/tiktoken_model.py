"""Kimi's tiktoken.model: each token's bytes and rank. The other rules are in Kimi's code."""

from base64 import b64decode
from pathlib import Path

from spmd.errors import UserError, reading
from spmd.io.sources.tokenizer_config import TokenizerConfig
from spmd.text.pre_tokenizer import PRE_TOKENIZERS
from spmd.text.vocabulary import Vocabulary, byte_level_piece

RESERVED_TOKENS = 256  # follow the ranks


def read_tiktoken(path: Path, config: TokenizerConfig) -> str:
    """Returns its tokenizer.json."""
    if config.tokenizer_class != "TikTokenTokenizer":
        raise UserError(
            f"{path} has no rule for splitting text, and its tokenizer_class is not Kimi's; "
            "give a tokenizer.json as --tokenizer"
        )
    with reading(path, "tiktoken vocabulary", KeyError):
        lines = (line.split() for line in path.read_bytes().splitlines() if line)
        ranked = {int(rank): b64decode(token, validate=True) for token, rank in lines}
        if sum(len(token) == 1 for token in {*ranked.values()}) != 256:
            raise ValueError("it lacks some bytes")
        pieces = [byte_level_piece(ranked[rank]) for rank in range(len(ranked))]
        reserved, named = (
            range(len(pieces), len(pieces) + RESERVED_TOKENS),
            config.added_tokens_decoder,
        )
        pieces += [
            named[id].content if id in named else f"<|reserved_token_{id}|>" for id in reserved
        ]
        plain = {id for id in reserved if id in named and not named[id].special}
        vocabulary = Vocabulary(pieces, {*reserved} - plain, plain, bos=None)
        return vocabulary.byte_level(vocabulary.merges_by_id(), PRE_TOKENIZERS["kimi-k2"])
