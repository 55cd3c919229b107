"""Each family's pre-tokenizer, which splits text into words. GGUF and .t files omit its rules."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """How a byte-level tokenizer cuts text before it merges."""

    patterns: tuple[str, ...] = ()
    ignore_merges: bool = False  # a piece that is in the vocabulary skips merging
    nfc: bool = False  # whether text is first normalised to Unicode NFC
    adds_bos: bool = False  # unless the file says otherwise


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKED_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"  # with combining marks
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_PATH_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _cased_words(ending: str = "", among: str = "") -> str:
    """Words that end where lower case turns to upper."""
    start, upper, lower = r"[^\r\n\p{L}\p{N}]?", f"[{_UPPER}{among}]", f"[{_LOWER}{among}]"
    return f"{start}{upper}*{lower}+{ending}|{start}{upper}+{lower}*{ending}"


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _PUNCTUATION, _SPACES])
QWEN2 = "|".join([_WORDS, r"\p{N}", _PUNCTUATION, _SPACES])
QWEN35 = "|".join([_MARKED_WORDS, r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
TEKKEN = "|".join([_cased_words(), r"\p{N}", _PATH_PUNCTUATION, _SPACES])
O200K = "|".join([_cased_words(f"{_CONTRACTIONS}?"), r"\p{N}{1,3}", _PATH_PUNCTUATION, _SPACES])
_WORDS_BUT_HAN = _cased_words(f"{_CONTRACTIONS}?", among=r"&&[^\p{Han}]")
KIMI = "|".join([r"\p{Han}+", _WORDS_BUT_HAN, r"\p{N}{1,3}", _PUNCTUATION, _SPACES])
_ASCII_MARKED_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Han and kana
    "|".join([_ASCII_MARKED_WORDS, r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES]),
)

# By the name that a GGUF file gives its pre-tokenizer.
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(
            (LLAMA3,), ignore_merges=True, adds_bos=True
        ),
        ("smaug-bpe", "dbrx"): PreTokenizer((LLAMA3,)),
        ("qwen2", "deepseek-r1-qwen"): PreTokenizer((QWEN2,), nfc=True),
        ("qwen35",): PreTokenizer((QWEN35,), nfc=True),
        ("refact", "smollm", "starcoder"): PreTokenizer((r"\p{N}", GPT2)),
        ("gpt-2",): PreTokenizer((GPT2,)),
        ("tekken",): PreTokenizer((TEKKEN,), ignore_merges=True, adds_bos=True),
        ("gpt-4o",): PreTokenizer((O200K,), ignore_merges=True),
        ("minimax-m2",): PreTokenizer((O200K,), nfc=True),
        ("glm4",): PreTokenizer((LLAMA3,), ignore_merges=True),
        ("deepseek-v3",): PreTokenizer(DEEPSEEK3),
        ("kimi-k2",): PreTokenizer((KIMI,), ignore_merges=True),
    }.items()
    for name in names
}
