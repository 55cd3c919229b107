"""The splitting, BOS and stop tokens of families whose vocabularies llama.cpp has no vectors of."""

import json
from base64 import b64encode

import pytest
import tokenizers
from gguf import TokenType

from spmd.errors import UserError
from spmd.io.sources.gguf_text import gguf_text
from spmd.io.sources.opening import open_text
from spmd.text.tokenizer import Tokenizer
from support import tiny
from support.gguf_files import text_keys

RANKS = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"abc", b"xyz", b"a\xe6"]
KIMI_TOKENS = {"[BOS]": True, "[EOS]": True, "<|im_end|>": True, "<think>": False}


def as_gguf(pre, added=(), kind=TokenType.CONTROL):
    keys = text_keys(260) | {"tokenizer.ggml.pre": pre}
    keys["tokenizer.ggml.tokens"] += added
    keys["tokenizer.ggml.token_type"] += [int(kind)] * len(added)
    return gguf_text(keys)


def as_checkpoint(folder, tokenizer, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return open_text(str(folder))


def kimi(folder, **changes):
    lines = (b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(RANKS))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    tokens = [{"content": text, "special": flag} for text, flag in KIMI_TOKENS.items()]
    ids = [len(RANKS) + n for n in (0, 1, 2, 22)]
    config = {"added_tokens_decoder": dict(zip(ids, tokens, strict=True)), "bos_token": "[BOS]"}
    config |= {"tokenizer_class": "TikTokenTokenizer"} | changes
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return open_text(str(folder))


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", "camel|Case|It's| |123|45|.\n/|a日本の|_x"),
        ("minimax-m2", "camel|Case|It's| |123|45|.\n/|a日本の|_x"),
        ("glm4", "camelCaseIt|'s| |123|45|.\n|/a日本の|_x"),
        ("deepseek-v3", "camelCaseIt|'s| |123|45|.\n|/a|日本の|_x"),
        ("kimi-k2", "camel|Case|It's| |123|45|.\n|/a|日本|の|_x"),
    ],
)
def test_text_is_cut_as_the_models_own_tokenizer_cuts_it(pre, words):
    splitter = tokenizers.Tokenizer.from_str(as_gguf(pre).tokenizer_json).pre_tokenizer
    text = words.replace("|", "")
    assert "|".join(text[slice(*span)] for _, span in splitter.pre_tokenize_str(text)) == words


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),  # Harmony
        (["<eos>", "<end_of_turn>"], ["</s>", "<start_of_turn>"]),  # Gemma 3
        (["<turn|>", "<|tool_response>"], ["<|turn>", "<tool_call|>"]),  # Gemma 4
        (["[e~["], ["]~b]"]),  # MiniMax
    ],
    ids=str,
)
def test_only_what_ends_a_turn_stops_an_answer(tmp_path, ends, others):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(ends + others)
    from_gguf = as_gguf("gpt-2", ends + others, TokenType.USER_DEFINED)
    for text in (as_checkpoint(tmp_path, tokenizer), from_gguf):
        stops = Tokenizer(text.tokenizer_json).decode(text.spec.stop_ids[2:], keeps_special=True)
        assert stops == "".join(ends)


@pytest.mark.parametrize(
    ("name", "asks", "expected"),
    [
        ("GemmaTokenizer", False, [256]),
        ("LlamaTokenizerFast", True, [256]),  # DeepSeek V3
        ("LlamaTokenizerFast", False, []),
        ("GPT2Tokenizer", True, []),
    ],
)
def test_who_gets_a_bos_that_the_post_processor_leaves_out(tmp_path, name, asks, expected):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = tokenizers.processors.ByteLevel()
    config = {"tokenizer_class": name, "add_bos_token": asks, "bos_token": "<|endoftext|>"}
    text = as_checkpoint(tmp_path, tokenizer, **config)
    assert Tokenizer(text.tokenizer_json).encode("") == expected


def test_tiktoken_joins_the_lowest_rank_first_in_a_checkpoint_and_in_gguf(tmp_path):
    text = kimi(tmp_path)
    ids = tokenizers.Tokenizer.from_str(text.tokenizer_json).get_vocab()
    keys = {"model": "gpt2", "pre": "kimi-k2", "tokens": sorted(ids, key=ids.get)}
    keys["token_type"] = [1] * len(RANKS) + [3] * 256
    for each in (text, gguf_text({f"tokenizer.ggml.{k}": v for k, v in keys.items()})):
        tokenizer = Tokenizer(each.tokenizer_json)
        assert tokenizer.encode("abcab") == [258, 257]  # by way of bc
        assert tokenizer.encode("xyz\nxyzx") == [
            259,
            *b"\nxyzx",
        ]  # only a whole word needs no merges
        assert tokenizer.encode("a日") == [*"a日".encode()]
        marked = tokenizer.encode("<|im_end|><think><|reserved_token_264|>")
        assert (marked, tokenizer.decode(marked)) == ([263, 283, 264], "<think>")
        assert (tokenizer.size, each.spec.stop_ids) == (len(RANKS) + 256, (262, 263))


def test_a_tiktoken_model_that_is_not_kimis_or_is_damaged_is_refused(tmp_path):
    with pytest.raises(UserError, match="no rule for splitting text"):
        kimi(tmp_path, tokenizer_class="QWenTokenizer")
    kimi(tmp_path)
    for damaged in ("YQ== 5\n", "YQ==\n", "? 0\n", ""):
        (tmp_path / "tiktoken.model").write_text(damaged)
        with pytest.raises(UserError, match="not a valid tiktoken vocabulary"):
            open_text(str(tmp_path))


def test_googles_qat_file_of_gemma_3_has_whole_tags_and_no_space_prefix():
    tags = ["<start_of_turn>", "<end_of_turn>", "<b>"]
    fields = {
        "model": "llama",
        "tokens": ["<eos>", "<bos>", *tags, "▁a", "a", "▁"],
        "token_type": [3, 3, 1, 1, 1, 1, 1, 1],
        "scores": [0.0] * 6 + [-1.0, -2.0],
        "eos_token_id": 0,
        "bos_token_id": 1,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    text = gguf_text(metadata | {"general.architecture": "gemma3"})
    tokenizer = Tokenizer(text.tokenizer_json)
    assert tokenizer.encode_chat("<bos><start_of_turn>a a<b><end_of_turn>") == [1, 2, 6, 5, 4, 3]
    assert set(tokenizer.special_tokens) == {0, 1, 2, 3} and text.spec.stop_ids == (0, 3)
