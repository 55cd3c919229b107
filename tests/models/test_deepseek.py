"""Their published settings and spellings. Their logits are in test_families.py."""

import json
from dataclasses import replace
from math import prod
from pathlib import Path

import gguf
import numpy as np
import pytest

from spmd.errors import UserError
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.opening import open_source
from spmd.models.families.deepseek_v3 import DeepseekV3
from support import cases, quantized

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
V3 = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "ep_size": 1}
V3 |= {"num_hidden_layers": 61, "num_attention_heads": 128, "rope_scaling": YARN}
KIMI = V3 | {"model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64}
KIMI |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
FLASH = json.loads((Path(__file__).parents[1] / "shapes/glm-4.7-flash/config.json").read_text())


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_spec(folder)


def assert_same_model(path, other):
    ours, theirs = open_source(str(path)), open_source(str(other))
    assert ours.spec.layers == theirs.spec.layers
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, matrices in ours.tensors.items():
        for one, two in zip(matrices, theirs.tensors[name], strict=True):
            rows = range(len(one.rows))
            np.testing.assert_array_equal(one.read(rows), two.read(rows), name)


def rewritten(path, changes, is_fused=False):
    """The golden GGUF with other keys. None leaves one out."""
    reader = gguf.GGUFReader(cases.GOLDEN / "deepseek-v3.gguf")
    writer = gguf.GGUFWriter(path, "deepseek2")
    for key, field in reader.fields.items():
        value = changes.get(key.removeprefix("deepseek2."), field.contents())
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, value, *field.types[:2])
    tensors = {each.name: each.data for each in reader.tensors}
    for name in [name for name in tensors if is_fused and "attn_k_b" in name]:
        keys, values = tensors.pop(name), tensors.pop(name.replace("k_b", "v_b"))
        fused = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        tensors[name.replace("k_b", "kv_b")] = np.vstack(fused).copy(order="C")
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("config", "billions"), [(V3, 671.0), (KIMI, 1026.4), (FLASH, 29.9)])
def test_published_models_have_their_size_without_the_head(tmp_path, config, billions):
    spec = spec_of(tmp_path, config)
    own = [each for each in spec.tensors() if each.layer != len(spec.layers)]
    assert round(sum(prod(t.source_shape) * t.stacked for t in own) / 1e9, 1) == billions


@pytest.mark.parametrize(("key", "value"), [("attention_bias", True), ("kv_lora_rank", 500)])
def test_an_option_that_we_do_not_compute_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(UserError, match=key):
        spec_of(tmp_path, V3 | {key: value})


def test_kimi_k25_in_int4_is_the_text_model_that_it_wraps(tmp_path):
    def publish(tensors):
        towers = dict.fromkeys(["vision_tower.a", "mm_projector.a"], np.ones(1, "f4"))
        return {f"language_model.{key}": each for key, each in tensors.items()} | towers

    name, int4 = "kimi-k2", cases.matrices(r"\.experts\.", quantized.packed(group=32))
    case = replace(cases.all_cases()[name], quantization=int4)
    wrapped = cases.write(tmp_path / "wrapped", name, replace(case, publish=publish))
    text = json.loads((wrapped / "config.json").read_text()) | {"model_type": "kimi_k2"}
    (wrapped / "config.json").write_text(
        json.dumps({"model_type": "kimi_k25", "text_config": text})
    )
    assert_same_model(wrapped, cases.write(tmp_path / "text", name, case, is_plain=True))


def test_an_older_gguf_has_both_up_projections_in_one_matrix(tmp_path):
    keys = {"key_length": 40, "value_length": 20, "head_count_kv": 4}
    keys |= {"key_length_mla": None, "value_length_mla": None}
    older = rewritten(tmp_path / "a.gguf", {f"attention.{k}": v for k, v in keys.items()}, True)
    assert_same_model(older, cases.GOLDEN / "deepseek-v3.gguf")


def test_the_router_of_deepseek_v2_is_refused(tmp_path):
    with pytest.raises(UserError, match="softmax"):
        open_source(str(rewritten(tmp_path / "v2.gguf", {"expert_gating_func": None})))


@pytest.mark.parametrize(
    ("vocabulary", "experts", "groups"), [(129280, 256, (8, 4)), (163840, 384, (1, 1))]
)
def test_an_older_gguf_gets_the_groups_that_it_does_not_record(vocabulary, experts, groups):
    keys = {"vocab_size": vocabulary, "expert_count": experts}
    keys |= {"attention.key_length": 192, "rope.dimension_count": 64}
    config = DeepseekV3.config_from_gguf(keys)
    assert (config["n_group"], config["topk_group"]) == groups
