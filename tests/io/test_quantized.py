"""Quantised checkpoints keep their values, or say that they do not."""

import json

import ml_dtypes
import numpy as np
import pytest
from msgspec import structs

from spmd.errors import UserError
from spmd.io import repack as repacking
from spmd.io.model_file import Manifest
from spmd.io.outline import outline
from spmd.io.repack import repack
from spmd.io.resolve import resolve
from spmd.io.sources import download
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.opening import open_source
from spmd.io.summary import summarise
from support import jobs, tiny
from support import quantized as q
from support.gguf_files import Kind, write_gguf
from support.stored_values import assert_same, in_file, in_source

BF16 = ml_dtypes.bfloat16
KEPT = {
    "gptq": (q.gptq(), "q4_s_128"),
    "gptq-asymmetric": (q.gptq(sym=False), "q4_k_128"),
    "gptq-v2": (q.gptq(group=64, sym=False, format="gptq_v2"), "q4_k_32"),
    "gptq-rows": (q.gptq(group=-1), "q4_s_128"),
    "gptq-2": (q.gptq(bits=2, group=32), "q4_0"),
    "gptq-8": (q.gptq(bits=8), "q8_0"),
    "awq": (q.awq(), "q4_k_128"),
    "awq-bf16": (q.awq(32, BF16), "q4_k_32_bf16"),
    "packed": (q.packed(), "q4_s_128_bf16"),
    "packed-32": (q.packed(group=32, actorder="weight"), "q4_0_bf16"),
    "packed-asymmetric": (q.packed(symmetric=False), "q4_k_128_bf16"),
    "packed-8": (q.packed(bits=8, group=-1), "q8_0_bf16"),
    "int8": (q.int8(), "q8_0_bf16"),
    "mxfp4": (q.mxfp4(False), "mxfp4"),
    "mxfp4-compressed": (q.mxfp4(True), "mxfp4"),
    "nvfp4-modelopt": (q.nvfp4(False), "nvfp4"),
    "nvfp4-compressed": (q.nvfp4(True), "nvfp4"),
}
BY_CHANNEL = q.compressed("float-quantized", type="float", strategy="channel")
ROUNDED = {
    "gptq-act-order": (q.gptq(group=32, sym=False, desc_act=True), "INT4", "q6_s"),
    "gptq-8-asymmetric": (q.gptq(bits=8, sym=False), "INT8", "q8_0"),
    "packed-act-order": (q.packed(group=32, actorder="group"), "INT4", "q6_s"),
    "packed-f32": (q.packed(dtype=np.float32), "INT4", "q6_s"),
    "packed-16": (q.packed(group=16), "INT4", "q6_s"),
    "fp8-tensor": (q.fp8({"quant_method": "fp8"}, False), "FP8", "q8_0"),
    "fp8-modelopt": (q.fp8({"quant_algo": "FP8"}, False), "FP8", "q8_0"),
    "fp8-fbgemm": (q.fp8({"quant_method": "fbgemm_fp8"}, True), "FP8", "q8_0"),
    "fp8-channel": (q.fp8(BY_CHANNEL, True), "FP8", "q8_0"),
}
UP = "model.layers.0.mlp.up_proj"


def repacked(folder, model, quant=None):
    """Returns the model file, and the values that the checkpoint stands for."""
    source, plain = (open_source(str(each)) for each in q.write_pair(folder, *model))
    assert_same(in_source(source), expected := in_source(plain))
    repack(source, folder / "model.h5", quant)
    return Manifest.read(folder / "model.h5"), expected


@pytest.mark.parametrize(("method", "format"), KEPT.values(), ids=KEPT)
def test_values_are_kept(tmp_path, monkeypatch, method, format):
    monkeypatch.setattr(repacking, "CHUNK_WEIGHTS", 10000)
    manifest, expected = repacked(tmp_path, q.quantize(method))
    assert_same(in_file(manifest.path), expected)
    assert {*manifest.header.formats.values()} == {format, "bf16"}
    assert summarise(manifest)["quant"] == "as stored"
    assert outline(str(tmp_path / "quantized"), None, None, None).formats == manifest.header.formats


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5", "qwen3-next", "mistral3", "qwen2-yarn"])
@pytest.mark.parametrize("method", ["awq", "gptq", "packed-asymmetric", "nvfp4-compressed"])
def test_experts_and_selected_rows_are_kept(tmp_path, name, method):
    manifest, expected = repacked(tmp_path, q.quantize(KEPT[method][0], name))
    assert_same(in_file(manifest.path), expected)


@pytest.mark.parametrize(("method", "source", "format"), ROUNDED.values(), ids=ROUNDED)
def test_what_is_rounded_again_says_so(tmp_path, method, source, format):
    manifest, expected = repacked(tmp_path, q.quantize(method))
    found, header = in_file(manifest.path), manifest.header
    for name in header.rounded:
        assert header.formats[name] == format
        assert np.linalg.norm(found[name] - expected[name]) < 0.025 * np.linalg.norm(expected[name])
    rounded = sum(
        each.size for name, each in expected.items() if each.ndim == 2 and "layers" in name
    )
    share = rounded / sum(each.size for each in expected.values())
    quant = "q8_0" if source == "FP8" else "partly as stored"
    assert summarise(manifest)["quant"] == f"{quant} (rounded again: {share:.0%} from {source})"


def test_heads_that_are_padded_within_a_group_are_rounded_again(tmp_path, monkeypatch):
    monkeypatch.setitem(q.WIDE, "head_dim", 48)
    header = repacked(tmp_path, q.quantize(q.awq(32)))[0].header
    assert header.rounded == {f"layers.{n}.attention_output": "INT4" for n in range(2)}


@pytest.mark.parametrize("method", ["gptq", "packed-asymmetric", "nvfp4-modelopt"])
def test_a_hub_checkpoint_is_planned_from_headers_and_fetched_once(
    tmp_path, hub, monkeypatch, method
):
    monkeypatch.setattr(download, "MAX_KEPT_BYTES", 0)
    local, _ = repacked(tmp_path, q.quantize(KEPT[method][0]))
    hub.push("owner/model", tmp_path / "quantized")
    size = (tmp_path / "quantized" / "model.safetensors").stat().st_size
    assert outline("owner/model", None, None, None).formats == local.header.formats
    assert hub.bytes_sent < size / 5
    hub.sent.clear()
    repack(open_source("owner/model"), tmp_path / "hub.h5")
    assert Manifest.read(tmp_path / "hub.h5").content_id == local.content_id
    assert hub.bytes_sent < 1.2 * size


@pytest.mark.thorough
def test_kept_values_give_the_logits_of_their_floats_on_three_ranks(tmp_path):
    models = [("awq-bf16", "qwen3-moe"), ("packed", "qwen3.5"), ("nvfp4-modelopt", "llama")]
    cases = []
    for method, name in models:
        pair = q.write_pair(tmp_path / method, *q.quantize(KEPT[method][0], name))
        files = resolve(str(pair[0])), resolve(str(pair[1]), "f16")
        cases += [(file, tiny.TOKENS[:40]) for file in files]
    logits = jobs.logits(cases, ranks=3)
    for found, expected in zip(logits[::2], logits[1::2], strict=True):
        # Activations are rounded to 8 bits, which now and then picks another expert.
        assert np.median(np.abs(found - expected)) < 0.03 * expected.std()


def test_a_quant_applies_to_what_is_not_quantised(tmp_path):
    header = repacked(tmp_path, q.quantize(q.awq(), ignored=("o_proj",)), "q4")[0].header
    names = "layers.0.up", "layers.0.attention_output", "output"
    assert [header.formats[name] for name in names] == ["q4_k_128", "q5_s", "q6_s"]
    assert header.describe_quant() == "q4 and as stored"


def test_each_module_takes_the_scheme_that_names_it(tmp_path):
    # 8-bit codes in rows have the tensors that twice as many 4-bit ones would have.
    config, stored, exact = q.quantize(q.packed(group=-1))
    other, *tensors = q.quantize(q.packed(bits=8, group=-1))
    group = other["quantization_config"]["config_groups"]["0"] | {"targets": ["re:.*down_proj$"]}
    groups = config["quantization_config"]["config_groups"]
    config["quantization_config"] |= {"config_groups": {"down": group, **groups}}
    for own, more in zip((stored, exact), tensors, strict=True):
        own |= {name: each for name, each in more.items() if "down_proj" in name}
    manifest, expected = repacked(tmp_path, (config, stored, exact))
    assert_same(in_file(manifest.path), expected)


def test_autogptqs_biases_of_zeros_are_passed_over(tmp_path):
    config, stored, exact = q.quantize(q.gptq())
    stored[f"{UP}.bias"] = np.zeros(256, np.float16)
    assert repacked(tmp_path, (config, stored, exact))[0].header.quant == "as stored"


def test_modelopts_own_config_file_is_read(tmp_path):
    config, stored, _ = q.quantize(q.nvfp4(False))
    folder = tiny.write_checkpoint(tmp_path / "m", config | {"quantization_config": None}, stored)
    with pytest.raises(UserError, match="no quantization_config"):
        open_source(str(folder))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert outline(str(folder), None, None, None).formats["layers.0.up"] == "nvfp4"


@pytest.mark.parametrize("kind", [Kind.NVFP4, Kind.Q4_0], ids=lambda kind: kind.name)
def test_a_gguf_files_scales_are_applied(tmp_path, kind):
    config = q.widened("qwen3-moe")
    factors = {"attn_q": [0.25], "ffn_down_exps": 0.5 ** np.arange(config["num_experts"])}
    more = {f"blk.1.{name}.scale": np.float32(each) for name, each in factors.items()}
    more["blk.1.attn_q.input_scale"] = np.float32([7])
    expected = in_source(open_source(str(write_gguf(tmp_path / "plain.gguf", config, kind))))
    expected["layers.1.query"] *= 0.25
    expected["layers.1.expert_down"] *= factors["ffn_down_exps"].repeat(128)[:, None]
    source = open_source(str(write_gguf(tmp_path / "scaled.gguf", config, kind, more=more)))
    assert_same(in_source(source), expected)
    repack(source, tmp_path / "model.h5")
    if kind == Kind.NVFP4:
        assert_same(in_file(tmp_path / "model.h5"), expected)
    else:
        rounded = Manifest.read(tmp_path / "model.h5").header.rounded
        assert rounded == {"layers.1.query": "Q4_0", "layers.1.expert_down": "Q4_0"}
    more["blk.1.attn_q.scale"] = np.float32([1, 2])
    with pytest.raises(UserError, match=r"attn_q.scale is \(2,\), and not 1 floats"):
        open_source(str(write_gguf(tmp_path / "bad.gguf", config, kind, more=more)))


def test_an_older_file_is_not_called_as_stored_if_it_was_rounded(model_file):
    header = structs.replace(Manifest.read(model_file()).header, quant="as stored")
    assert header.describe_quant() == "as stored"
    header = structs.replace(header, formats=header.formats | {"output": "q6_s"})
    assert header.describe_quant() == "partly as stored (rounded again: 12% from other types)"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        (q.gptq(bits=3)[0], r"3 - at `\$.bits`"),
        (q.gptq(format="marlin")[0], "marlin"),
        (q.gptq()[0] | {"rotation": "hadamard"}, "rotation"),
        (q.gptq()[0] | {"dynamic": {"+:.*up": {"bits": 8}}}, "dynamic"),
        (q.awq()[0] | {"version": "gemv"}, "gemv"),
        (q.packed()[0] | {"format": "marlin-24"}, "marlin-24"),
        (q.packed()[0] | {"transform_config": {"config_groups": 1}}, "transform_config"),
        (q.packed()[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (q.compressed("int-quantized", strategy="tensor"), "strategy='tensor'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
def test_other_methods_are_refused_from_the_config_alone(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny.BASE | {"quantization_config": config}))
    with pytest.raises(UserError, match=message):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("method", "keys", "tensors", "message"),
    [
        (q.gptq(sym=False), {"sym": True}, {}, "says it is symmetric"),
        (q.gptq(group=32, desc_act=True), {"desc_act": False}, {}, "g_idx in act-order"),
        (q.gptq(desc_act=True), {}, {"g_idx": np.full(128, 9, "i4")}, "names a group"),
        (q.gptq(desc_act=True), {}, {"g_idx": None}, f"there is no {UP}.g_idx"),
        (q.gptq(), {"group_size": 32}, {}, r"scales is F16 \(\d, \d+\), and should be"),
        (q.awq(), {}, {"qzeros": None}, f"there is no {UP}.qzeros"),
        (q.awq(), {}, {"scales": np.full((1, 256), np.inf, "f2")}, "cannot hold"),
        (q.awq(), {"quant_method": "fp8"}, {}, "does not call for"),
        (q.mxfp4(True), {}, {"weight_scale": np.full((256, 4), 255, "u1")}, "NaN or negative"),
        (q.nvfp4(True), {}, {"weight_global_scale": np.zeros(1, "f4")}, "cannot hold"),
        (q.nvfp4(False), {}, {"pre_quant_scale": np.ones(128, "f4")}, "has no place"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, method, keys, tensors, message):
    config, stored, _ = q.quantize(method)
    config["quantization_config"] = config["quantization_config"] | keys
    stored |= {f"{UP}.{name}": each for name, each in tensors.items()}
    stored = {name: each for name, each in stored.items() if each is not None}
    folder = tiny.write_checkpoint(tmp_path / "model", config, stored)
    with pytest.raises(UserError, match=message):
        repack(open_source(str(folder)), tmp_path / "model.h5")
