import gguf
import numpy as np
import pytest

from spmd.errors import UserError
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.parts import Part
from spmd.io.resolve import resolve
from spmd.io.sources.gguf_header import read_gguf
from spmd.io.sources.opening import open_source, open_text
from spmd.text.tokenizer import Tokenizer
from spmd.text.vocabulary import ALPHABET
from support import tiny
from support.dllama_files import BYTE_LEVEL, KINDS, write_m, write_t
from support.vectors import tokenizer_vectors


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_values_are_kept_exactly(tmp_path, kind):
    path, tokens = write_m(tmp_path / "model.m", kind=kind), write_t(tmp_path / "tokens.t")
    manifest = Manifest.read(resolve(str(path), tokenizer=str(tokens)))
    held, weights = (
        map_parts(manifest, map(Part, manifest.header.tensors)),
        tiny.weights(tiny.BASE),
    )
    for ours, theirs in (("key", "self_attn.k_proj"), ("down", "mlp.down_proj")):
        rounded = gguf.quants.quantize(weights[f"model.layers.1.{theirs}.weight"], kind)
        expected = gguf.quants.dequantize(rounded, kind)
        np.testing.assert_array_equal(held[f"layers.1.{ours}"].decode(), expected)


def test_a_model_without_its_tokenizer_names_the_flag(tmp_path):
    with pytest.raises(UserError, match="--tokenizer"):
        open_source(str(write_m(tmp_path / "model.m")))


def test_a_byte_level_vocabulary(tmp_path):
    text = open_text(str(write_t(tmp_path / "tokens.t")))
    tokenizer = Tokenizer(text.tokenizer_json)
    assert tokenizer.encode("hi hi!<|im_end|><think>") == [258, 256, 257, 0, 260, 261]
    assert tokenizer.decode(tokenizer.encode("é\n日<|im_end|><think>")) == "é\n日<think>"
    assert (text.spec.stop_ids, text.spec.chat_template) == ((258, 260), tiny.TEMPLATE)


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = [" a", "日a", " ", "a", "日"]
    tokens = [
        b"<unk>",
        b"<s>",
        b"</s>",
        *(bytes([n]) for n in range(256)),
        *map(str.encode, pieces),
    ]
    tokenizer = Tokenizer(open_text(str(write_t(tmp_path / "t.t", tokens, 1, 2))).tokenizer_json)
    assert tokenizer.encode("a日a\n</s>") == [1, 259, 260, 3 + ord("\n"), 2]


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2"])
def test_a_real_vocabulary_gets_its_familys_splitting(tmp_path, name):
    path, texts, expected = tokenizer_vectors(name)
    keys, to_byte = read_gguf([path])[0], {letter: byte for byte, letter in ALPHABET.items()}
    tokens = [each.translate(to_byte).encode("latin-1") for each in keys["tokenizer.ggml.tokens"]]
    bos = keys["tokenizer.ggml.bos_token_id"]
    tokenizer = Tokenizer(
        open_text(str(write_t(tmp_path / "t.t", tokens, bos, bos))).tokenizer_json
    )
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == expected


def test_tekken_is_not_taken_for_sentencepiece(tmp_path):
    tokens = [b"<unk>", b"<s>", b"</s>", b"[INST]", *(bytes([n]) for n in range(256)), b"aB"]
    tokenizer = Tokenizer(open_text(str(write_t(tmp_path / "t.t", tokens, 1, 2))).tokenizer_json)
    assert tokenizer.encode("[INST]aB") == [1, 3, 4 + ord("a"), 4 + ord("B")]


@pytest.mark.parametrize(
    "rest",
    [[b"<|a|>", b"<|b|>"], [*(b"%d" % n for n in range(1000)[10:]), b"<|a|>", b"<|im_start|>"]],
)
def test_a_vocabulary_of_no_known_family_is_refused(tmp_path, rest):
    tokens = BYTE_LEVEL[:256] + rest
    with pytest.raises(UserError, match=r"no known family.*--tokenizer"):
        open_text(str(write_t(tmp_path / "t.t", tokens, len(tokens) - 2, len(tokens) - 1)))
