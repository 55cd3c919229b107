import logging

import gguf
import numpy as np
import pytest

from spmd.errors import UserError
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.resolve import resolve
from spmd.io.sources.gguf_header import read_gguf
from spmd.io.sources.gguf_text import gguf_text
from spmd.io.sources.opening import open_source
from spmd.parallel.plan import Plan
from spmd.parallel.shard import Shard
from spmd.text.tokenizer import Tokenizer
from support import tiny
from support.gguf_files import Kind, adjacent_pairs, write_gguf
from support.vectors import tokenizer_vectors

KEPT = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]
LOW_BIT = ["Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "IQ3_S", "IQ3_XXS", "IQ2_S"]
LOW_BIT += ["IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
WIDE = tiny.BASE | {"hidden_size": 512, "intermediate_size": 768, "num_attention_heads": 8}
WIDE |= {"head_dim": 64, "num_hidden_layers": 1, "vocab_size": 320}


def decoded_by_gguf(path):
    return {
        t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors
    }


def shards(path, ranks):
    manifest = Manifest.read(resolve(str(path)))
    parts = (
        Shard(manifest.header, Plan.equal_shares(manifest.spec, ranks), rank).parts()
        for rank in range(ranks)
    )
    return [map_parts(manifest, each) for each in parts]


@pytest.mark.parametrize("kind", KEPT + LOW_BIT)
def test_values_are_kept_exactly_in_few_more_bytes(tmp_path, kind):
    path = write_gguf(tmp_path / "model.gguf", WIDE, Kind[kind])
    expected, held = decoded_by_gguf(path), shards(path, 5)

    def joined(name, axis):
        return np.concatenate([shard[name].decode() for shard in held], axis)

    np.testing.assert_array_equal(joined("embedding", 0), expected["token_embd.weight"])
    np.testing.assert_array_equal(joined("layers.0.down", 1), expected["blk.0.ffn_down.weight"])
    queries = adjacent_pairs(joined("layers.0.query", 0), 64)
    np.testing.assert_array_equal(queries, expected["blk.0.attn_q.weight"])
    stored = sum(extent.size for extent in Manifest.read(resolve(str(path))).extents.values())
    allowance = 1.05 if kind in LOW_BIT else 1.03
    assert stored <= allowance * sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0"])
def test_other_types_are_converted_with_a_line_saying_so(tmp_path, caplog, kind):
    path = write_gguf(tmp_path / "model.gguf", WIDE, Kind[kind])
    with caplog.at_level(logging.INFO):
        found = shards(path, 1)[0]["layers.0.up"].decode()
    assert f"Converting {kind} weights to q6_s" in caplog.text
    expected = decoded_by_gguf(path)["blk.0.ffn_up.weight"]
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_quant_applies_only_to_files_that_are_not_quantized(tmp_path):
    for kind, result in ((Kind.F16, "q8_0"), (Kind.Q5_0, "q5_0")):
        path = resolve(str(write_gguf(tmp_path / f"{result}.GGUF", kind=kind)), "q8_0")
        assert set(Manifest.read(path).header.formats.values()) == {result}


def test_the_text_comes_from_the_file_without_its_filler_tokens(tmp_path):
    text = open_source(str(write_gguf(tmp_path / "model.gguf"))).text
    tokenizer = Tokenizer(text.tokenizer_json)
    assert (tokenizer.size, text.spec.chat_template, text.spec.stop_ids) == (
        260,
        tiny.TEMPLATE,
        (256, 258),
    )
    assert tokenizer.encode("é 1<|im_end|>") == tiny.byte_tokenizer().encode("é 1<|im_end|>").ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "gemma2"}, "architecture 'gemma2'"),
        ({"llama.rope.scaling.type": "longrope"}, "rope type 'longrope'"),
        ({"llama.rope.dimension_count": 16}, "rope.dimension_count=16"),
        ({"llama.attention.causal": False}, "is_causal=False"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'.*--tokenizer"),
        ({"tokenizer.ggml.pre": None}, "names no pre-tokenizer.*--tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer model 't5'"),
        ({"general.type": "adapter"}, "LoRA adapter; merge"),
        ({"llama.attention.novel": 3}, "llama.attention.novel=3"),
        ({"llama.attention.rope_pattern": [True, False]}, "rope_pattern"),
        ({"llama.expert_gating_func": 2}, "expert_gating_func=2"),
        ({"llama.logit_scale": 8.0}, "llama.logit_scale=8"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase.*--tokenizer"),
        ({"tokenizer.ggml.add_space_prefix": True}, "add_space_prefix.*--tokenizer"),
        ({"tokenizer.ggml.novel": True}, "tokenizer.ggml.novel"),
        ({"general.sampling.mirostat": 2}, "mirostat=2"),
    ],
)
def test_what_is_unknown_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(UserError, match=rf"model\.gguf: .*{message}"):
        open_source(str(write_gguf(tmp_path / "model.gguf", changes=changes)))


def test_another_tokenizer_replaces_the_files_own(tmp_path, checkpoint):
    path = write_gguf(tmp_path / "model.gguf", changes={"tokenizer.ggml.pre": None})
    text = open_source(str(path), str(checkpoint())).text
    assert text.tokenizer_json == (checkpoint() / "tokenizer.json").read_text()


def test_a_bare_tokenizer_keeps_the_files_template_and_stops(tmp_path):
    tiny.byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    path = str(write_gguf(tmp_path / "model.gguf", changes={"tokenizer.ggml.pre": None}))
    spec = open_source(path, str(tmp_path / "tokenizer.json")).text.spec
    assert (spec.chat_template, spec.stop_ids) == (tiny.TEMPLATE, (256, 258))


def test_an_early_nemotron_file_needs_its_rope_base(tmp_path):
    path = str(
        write_gguf(tmp_path / "m.gguf", tiny.CONFIGS["deci"], changes={"deci.rope.freq_base": None})
    )
    with pytest.raises(UserError, match="--rope-theta"):
        resolve(path)
    attention = Manifest.read(resolve(path, rope_theta=5e5)).spec.layers[0].attention.layer
    assert attention.rope.frequencies[1] == 5e5 ** (-1 / 16)


def test_a_split_file_opens_from_any_part_and_misses_none(tmp_path):
    write_gguf(tmp_path / "model.gguf", parts=3)
    first, second, third = sorted(tmp_path.iterdir())
    found = [open_source(str(part)).tensors.values() for part in (first, second)]
    assert [each.stored for (each,) in found[0]] == [each.stored for (each,) in found[1]]
    third.unlink()
    with pytest.raises(UserError, match=r"00003-of-00003\.gguf does not exist"):
        open_source(str(first))
    with pytest.raises(UserError, match="one of 3 parts"):
        open_source(str(first.rename(tmp_path / "renamed.gguf")))


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "gemma-4"])
def test_token_ids_match_llama_cpps_vectors(name):
    path, texts, expected = tokenizer_vectors(name)
    metadata = read_gguf([path])[0]
    if name == "qwen35":  # its vectors have combining marks, and llama.cpp does not normalise them
        normalising = Tokenizer(gguf_text(metadata).tokenizer_json)
        assert normalising.encode("e\u0301") == normalising.encode("\u00e9")
        metadata |= {"tokenizer.ggml.normalizer.nfc": False}
    tokenizer = Tokenizer(gguf_text(metadata).tokenizer_json)
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts
    assert len(tokenizer.encode("")) == name.startswith(("llama", "gemma"))
