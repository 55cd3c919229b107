"""The rules by which each family cuts text into words, which GGUF and .t files leave out."""

from typing import NamedTuple


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text before it merges."""

    patterns: tuple[str, ...] = ()
    whole_words: bool = False  # a piece that is in the vocabulary skips merging
    composes: bool = False  # Unicode NFC comes first
    adds_bos: bool = False  # unless the file says otherwise


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _MARKS, _SPACES])
QWEN2 = "|".join([_WORDS, r"\p{N}", _MARKS, _SPACES])
TEKKEN = "|".join([_CASED_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])

# By the name that a GGUF file gives its pre-tokenizer.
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
