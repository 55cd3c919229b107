"""Keys that other converters write into a GGUF file, and the stop tokens that follow from it."""

import pytest
from gguf import TokenType

from spmd.io.sources.opening import open_source
from spmd.text.tokenizer import Tokenizer
from support import tiny
from support.gguf_files import text_keys, write_gguf

USUAL_STOP_IDS = 256, 258


def opened(path, changes=None):
    return open_source(str(write_gguf(path, changes=changes)))


@pytest.mark.parametrize("value", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        "tokenizer.ggml.add_padding_token",
        "tokenizer.ggml.add_unknown_token",
        "llama.use_parallel_residual",
    ],
)
def test_a_key_that_llama_cpp_ignores_changes_nothing(tmp_path, key, value):
    plain, changed = opened(tmp_path / "plain.gguf"), opened(tmp_path / "m.gguf", {key: value})
    assert (changed.spec, changed.text) == (plain.spec, plain.text)


def test_ollamas_eos_token_ids_become_stop_tokens(tmp_path):
    assert opened(tmp_path / "plain.gguf").text.spec.stop_ids == USUAL_STOP_IDS
    changes = {
        "tokenizer.ggml.add_padding_token": False,
        "tokenizer.ggml.add_unknown_token": False,
        "tokenizer.ggml.eos_token_ids": [258, 257],
    }
    assert opened(tmp_path / "m.gguf", changes).text.spec.stop_ids == (256, 257, 258)


@pytest.mark.parametrize("token_type", [TokenType.CONTROL, TokenType.USER_DEFINED])
def test_starcoders_file_separators_are_stop_tokens(tmp_path, token_type):
    keys = text_keys(tiny.BASE["vocab_size"])
    keys["tokenizer.ggml.tokens"][260:263] = ["<file_sep>", "<repo_name>", "<fim_prefix>"]
    keys["tokenizer.ggml.token_type"][260:263] = [int(token_type)] * 3
    text = opened(tmp_path / "m.gguf", keys).text
    assert text.spec.stop_ids == (*USUAL_STOP_IDS, 260, 261)
    assert Tokenizer(text.tokenizer_json).decode([260, 261]) == ""
