"""Tensors that sources store fused, reordered or scaled."""

import logging

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.errors import UserError
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.resolve import resolve
from spmd.io.sources import fp8
from spmd.io.sources.opening import open_source
from spmd.io.sources.stored import Stored
from spmd.parallel.plan import Plan
from spmd.parallel.shard import Shard
from support import tiny
from support.gguf_files import Kind, write_gguf

DENSE, MIXTURE = tiny.CONFIGS["qwen3.5"], tiny.CONFIGS["qwen3.5-moe"]


def values(path):
    tensors = open_source(str(path)).tensors
    return {
        k: np.stack([each.read(range(len(each.rows))) for each in v]) for k, v in tensors.items()
    }


def assert_same_model(found, expected):
    found, expected = values(found), values(expected)
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name)


@given(st.lists(st.integers(0, 23), min_size=1))
def test_any_rows_are_read_in_any_order(tmp_path_factory, rows):
    path, matrices = tmp_path_factory.getbasetemp() / "rows", np.arange(120, dtype="f4")
    path.write_bytes(b"header" + matrices.tobytes())
    found = Stored(path, 6, Kind.F32, (4, 6, 5)).read(np.array(rows))
    np.testing.assert_array_equal(found, matrices.reshape(24, 5)[rows])


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("name", tiny.RECURRENT)
def test_both_gguf_layouts_hold_the_checkpoints_model(checkpoint, tmp_path, name, is_merged):
    path = write_gguf(tmp_path / "m.gguf", tiny.CONFIGS[name] | {"is_merged": is_merged}, Kind.F32)
    assert_same_model(path, checkpoint(name))


def test_experts_may_be_apart_and_the_text_model_alone(checkpoint, tmp_path):
    tensors = {}
    for name, stack in tiny.weights(MIXTURE).items():
        module, _, fused = name.rpartition(".experts.")
        if not module:
            tensors[name] = stack
            continue
        roles = fused.split("_")[:-1]
        for role, experts in zip(roles, np.split(stack, len(roles), axis=1), strict=True):
            tensors |= {
                f"{module}.experts.{n}.{role}_proj.weight": w for n, w in enumerate(experts)
            }
    folder = tiny.write_checkpoint(tmp_path / "m", MIXTURE | {"is_wrapped": False}, tensors)
    assert_same_model(folder, checkpoint("qwen3.5-moe"))


@pytest.mark.parametrize(
    ("kind", "head", "format"),
    [
        ("Q4_K", 128, "q4_k_128"),
        ("Q5_K", 128, "q5_k_128"),
        ("Q6_K", 128, "q6_k_128"),
        ("Q4_K", 256, "q4_k"),
        ("Q5_1", 128, "q5_1"),
        ("Q4_K", 64, "q6_s"),
    ],
)
def test_heads_of_columns_change_places_exactly_if_blocks_allow(
    tmp_path, caplog, kind, head, format
):
    config = DENSE | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    config |= {"layer_types": ["linear_attention"], "linear_value_head_dim": head}
    path = write_gguf(tmp_path / "m.gguf", config | {"linear_num_value_heads": 8}, Kind[kind])
    with caplog.at_level(logging.INFO):
        manifest = Manifest.read(resolve(str(path)))
    name, plan = "layers.0.delta_output", Plan.equal_shares(manifest.spec, 3)
    assert manifest.header.formats[name] == format
    held = [map_parts(manifest, Shard(manifest.header, plan, n).parts()) for n in range(3)]
    found = np.hstack([shard[name].decode() for shard in held])
    (stored,) = (t for t in gguf.GGUFReader(path).tensors if "ssm_out" in t.name)
    heads = gguf.quants.dequantize(stored.data, stored.tensor_type).reshape(256, 8, head)
    expected = heads[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(256, -1)
    is_rounded = "rounds them again" in caplog.text
    assert is_rounded == (format == "q6_s")
    assert np.linalg.norm(found - expected) <= 0.02 * is_rounded * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_num_value_heads": 5}, "2 linear key heads do not divide 5"),
        ({"linear_conv_kernel_dim": 3}, r"conv1d.weight is \(320, 1, 4\)"),
        ({"linear_num_key_heads": 3}, r"in_proj_qkv.weight is \(320, 96\)"),
        ({"layer_types": ["linear_attention", "full_attention", "mamba"]}, "layer_types"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "rope cannot turn 3 of"),
        ({"rope_parameters": {"partial_rotary_factor": 2.0}}, "partial_rotary_factor=2"),
        ({"hidden_act": "gelu_new"}, "hidden_act"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_recurrent_config_that_we_cannot_follow_is_refused(tmp_path, change, message):
    folder = tiny.write_checkpoint(tmp_path / "m", DENSE | change, tiny.weights(DENSE))
    with pytest.raises(UserError, match=message):
        open_source(str(folder))


def in_fp8(config, block):
    """A model's tensors in 8 bits, and the values that those stand for."""
    rng, stored, exact = np.random.default_rng(0), {}, {}
    for name, weights in tiny.weights(config).items():
        stored[name] = exact[name] = weights.astype(np.float32)
        if "proj" not in name or name.endswith(("bias", "in_proj_a.weight")):
            continue
        *stack, rows, columns = weights.shape
        height, width = block or (rows, columns)
        scales = rng.uniform(1e-3, 1e-2, (*stack, -(-rows // height), -(-columns // width)))
        scales = scales.astype(ml_dtypes.bfloat16)
        each = np.kron(scales.astype("f4"), np.ones((height, width), "f4"))[..., :rows, :columns]
        stored[name] = (exact[name] / each).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales if block else scales.reshape(stack)
        exact[name] = stored[name].astype(np.float32) * each
    return stored, exact


def fp8_config(config, block):
    options = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return config | {"quantization_config": options | {"modules_to_not_convert": ["lm_head"]}}


@pytest.mark.parametrize("block", [[128, 128], [48, 40], None], ids=str)
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-moe", "ministral3"])
def test_fp8_checkpoints_hold_their_scaled_values(tmp_path, name, block):
    config = tiny.CONFIGS[name]
    stored, exact = in_fp8(config, block)
    found = tiny.write_checkpoint(tmp_path / "fp8", fp8_config(config, block), stored)
    assert_same_model(found, tiny.write_checkpoint(tmp_path / "f32", config, exact))


def test_every_fp8_code_has_its_value():
    codes = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(fp8.VALUES, codes.astype(np.float32))


def test_fp8_with_the_wrong_scales_is_refused(tmp_path):
    config, (stored, _) = fp8_config(tiny.BASE, [128, 128]), in_fp8(tiny.BASE, [128, 128])
    name = "model.layers.0.mlp.up_proj.weight"
    cases = {
        "no quantization_config": (tiny.BASE, stored),
        r"_scale_inv is BF16 \(., .\), and should be": (fp8_config(tiny.BASE, [32, 32]), stored),
        "there is no .*_scale_inv": (
            config,
            {k: v for k, v in stored.items() if k != f"{name}_scale_inv"},
        ),
        "scale_inv has no place": (config, stored | {name: stored[name].astype("f4")}),
        "NaN": (config, stored | {f"{name}_scale_inv": np.full((2, 1), np.inf, "f4")}),
    }
    for n, (message, case) in enumerate(cases.items()):
        with pytest.raises(UserError, match=message):
            resolve(str(tiny.write_checkpoint(tmp_path / str(n), *case)), "f16")
