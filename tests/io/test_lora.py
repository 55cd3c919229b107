"""Adapters as PEFT saves them, against their merge in NumPy."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from spmd.errors import UserError
from spmd.io import repack as repacking
from spmd.io.model_file import Manifest
from spmd.io.outline import outline
from spmd.io.repack import repack
from spmd.io.resolve import resolve
from spmd.io.sources.opening import open_source
from spmd.io.summary import summarise
from support import quantized, tiny
from support.gguf_files import Kind, write_gguf
from support.stored_values import in_file, in_source

RANK, ALPHA = 4, 6
EMBEDDING, OUTPUT = "model.embed_tokens", "lm_head"
QUERY = "model.layers.0.self_attn.q_proj"


class Adapter:
    """Grows an adapter and the merged weights together."""

    def __init__(self, config, weights=None, **keys):
        self.config, self.tensors, self.rng = config, {}, np.random.default_rng(0)
        self.keys = {
            "peft_type": "LORA",
            "r": RANK,
            "lora_alpha": ALPHA,
            "use_qalora": False,
        } | keys
        self.merged = {k: v.astype("f4") for k, v in (weights or tiny.weights(config)).items()}

    def draw(self, name, *shape):
        self.tensors[name] = self.rng.normal(0, 0.1, shape).astype("f4")
        return self.tensors[name]

    def linear(self, module, rank=RANK, scale=ALPHA / RANK):
        rows, columns = (weights := self.merged[f"{module}.weight"]).shape
        a = self.draw(f"{module}.lora_A.weight", rank, columns)
        weights += scale * self.draw(f"{module}.lora_B.weight", rows, rank) @ a
        if self.keys.get("use_dora"):
            lengths = self.draw(f"{module}.lora_magnitude_vector", rows)
            weights *= (lengths / np.linalg.norm(weights, axis=1))[:, None]
        return self

    def all_linear(self):
        for name, weights in self.merged.items():
            if weights.ndim == 2 and name.startswith("model.layers") and name.endswith("weight"):
                self.linear(name.removesuffix(".weight"))
        return self

    def write(self, folder, prefix=""):
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.keys))
        tensors = {f"base_model.model.{prefix}{k}": v for k, v in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        return str(folder)

    def check(self, folder, base=None, prefix="", **changes):
        """Returns the merged source."""
        base = base or tiny.write_checkpoint(folder / "base", self.config)
        source = open_source(str(base), adapter=self.write(folder / "adapter", prefix))
        merged = tiny.write_checkpoint(folder / "merged", self.config | changes, self.merged)
        found, expected = in_source(source), in_source(open_source(str(merged)))
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)
        return source


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("name", ["llama", "mixtral", "granite4", "qwen3-next", "mistral3"])
def test_every_linear_layer_is_merged(tmp_path, name, use_dora):
    prefix = "language_model." * (name == "mistral3")
    Adapter(tiny.CONFIGS[name], use_dora=use_dora).all_linear().check(tmp_path, prefix=prefix)


@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3.5"])
def test_a_gguf_files_reordered_rows_and_columns_get_their_own_update(tmp_path, name):
    base = write_gguf(tmp_path / "base.gguf", tiny.CONFIGS[name], Kind.F32)
    Adapter(tiny.CONFIGS[name]).all_linear().check(tmp_path, base)


def test_patterns_and_rslora_set_each_scale(tmp_path):
    patterns = {"rank_pattern": {r"0\.self_attn\.q_proj": 9}, "alpha_pattern": {"up_proj": 1}}
    adapter = Adapter(tiny.BASE, use_rslora=True, **patterns).linear(QUERY, 9, ALPHA / 3)
    adapter.linear("model.layers.1.self_attn.q_proj", scale=ALPHA / 2)
    adapter.linear("model.layers.1.mlp.up_proj", scale=1 / 2).check(tmp_path)


def test_saved_modules_and_biases_replace_the_models(tmp_path):
    adapter = Adapter(tiny.CONFIGS["qwen2-yarn"], bias="lora_only").linear(QUERY)
    adapter.merged[f"{QUERY}.bias"] = adapter.draw(f"{QUERY}.base_layer.bias", 192)
    adapter.merged["model.norm.weight"] = adapter.draw("model.norm.weight", 96)
    adapter.check(tmp_path)


@pytest.mark.parametrize("targets", [["down_proj"], ["down_proj", "gate_up_proj"]], ids=" ".join)
def test_fused_experts_are_merged(tmp_path, targets):
    keys = {"target_parameters": [f"experts.{t}" for t in targets], "peft_version": "0.19.0"}
    adapter, module = Adapter(tiny.CONFIGS["qwen3-moe"], **keys), "model.layers.1.mlp.experts"
    for target, wrapper in zip(targets, ["", ".base_layer"], strict=False):
        parts = target.removesuffix("_proj").split("_")
        rows, columns = adapter.merged[f"{module}.0.{parts[0]}_proj.weight"].shape
        a = adapter.draw(f"{module}{wrapper}.lora_A.weight", 18 * RANK, columns)
        b = adapter.draw(f"{module}{wrapper}.lora_B.weight", rows * len(parts), RANK * 18)
        updates = np.einsum("ore,eri->eoi", b.reshape(-1, RANK, 18), a.reshape(18, RANK, -1))
        for expert, update in enumerate(ALPHA / RANK * updates):
            for part, own in zip(parts, np.split(update, len(parts)), strict=True):
                adapter.merged[f"{module}.{expert}.{part}_proj.weight"] += own
    adapter.check(tmp_path)


def test_an_update_of_a_tied_embedding_leaves_the_output_alone(tmp_path):
    adapter = Adapter(tiny.BASE | {"tie_word_embeddings": True})
    base = adapter.draw(f"{EMBEDDING}.base_layer.weight", 300, 96)
    a = adapter.draw(f"{EMBEDDING}.lora_embedding_A", RANK, 300)
    update = ALPHA / RANK * (adapter.draw(f"{EMBEDDING}.lora_embedding_B", 96, RANK) @ a).T
    adapter.merged |= {f"{EMBEDDING}.weight": base + update, f"{OUTPUT}.weight": base}
    adapter.check(tmp_path, tie_word_embeddings=False)


@pytest.mark.parametrize("stays_tied", [False, True])
def test_a_saved_embedding_stays_tied_if_it_was_trained_so(tmp_path, stays_tied):
    adapter = Adapter(tiny.BASE | {"tie_word_embeddings": True}, ensure_weight_tying=stays_tied)
    old, new = adapter.merged[f"{EMBEDDING}.weight"], adapter.draw(f"{EMBEDDING}.weight", 300, 96)
    adapter.merged |= {f"{EMBEDDING}.weight": new, f"{OUTPUT}.weight": new if stays_tied else old}
    assert adapter.check(tmp_path).spec.lm_head.tied == stays_tied


def test_a_quantised_matrix_is_rounded_again_and_the_others_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(repacking, "CHUNK_WEIGHTS", 1000)
    config, stored, exact = quantized.quantize(quantized.awq())
    base = tiny.write_checkpoint(tmp_path / "base", config, stored)
    adapter = Adapter(config, exact).linear(QUERY)
    source = adapter.check(tmp_path, base, quantization_config=None)
    repack(source, tmp_path / "model.h5")
    found, manifest = in_file(tmp_path / "model.h5"), Manifest.read(tmp_path / "model.h5")
    for name, values in in_source(source).items():
        limit = 0.025 * (name == "layers.0.query")
        assert np.linalg.norm(found[name] - values) <= limit * np.linalg.norm(values)
    assert manifest.header.rounded == {"layers.0.query": "INT4"}
    assert summarise(manifest)["adapter"].startswith("adapter (")
    planned = outline(str(base), None, None, None, str(tmp_path / "adapter"))
    assert planned.formats == manifest.header.formats


def test_the_cache_tells_adapters_and_their_versions_apart(tmp_path, checkpoint, fresh_cache):
    base, adapter = str(checkpoint()), Adapter(tiny.BASE).linear(QUERY)
    folder = adapter.write(tmp_path / "adapter")
    plain, first = resolve(base, "f16"), resolve(base, "f16", lora=folder)
    assert plain != first == resolve(base, "f16", lora=folder)
    adapter.linear(OUTPUT).write(tmp_path / "adapter")
    second = resolve(base, "f16", lora=folder)
    assert [each.exists() for each in (plain, first, second)] == [True, False, True]
    with pytest.raises(UserError, match="--lora are for repacking"):
        resolve(str(second), lora=folder)


def test_an_adapter_comes_from_the_hub(tmp_path, checkpoint, hub):
    folder = Adapter(tiny.BASE).linear(QUERY).write(tmp_path / "adapter")
    hub.push("owner/adapter", tmp_path / "adapter")
    local, fetched = (resolve(str(checkpoint()), lora=each) for each in (folder, "owner/adapter"))
    assert Manifest.read(fetched).content_id == Manifest.read(local).content_id
    with pytest.raises(UserError, match="--lora"):
        open_source("owner/adapter")


def test_an_adapter_beside_its_base_is_merged_only_if_it_is_named(tmp_path):
    adapter = Adapter(tiny.BASE).linear(QUERY)
    base = adapter.write(tiny.write_checkpoint(tmp_path / "base"))
    with pytest.raises(UserError, match="--lora"):
        open_source(base)
    assert open_source(base, adapter=base).tensors["layers.0.query"][0].update


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, {}, "task_type"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"layer_replication": [[0, 1]]}, {}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [0]}, {}, "trainable_token_indices"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"target_parameters": ["down_proj"], "peft_version": "0.18.1"}, {}, "PEFT 0.19"),
        ({"rank_pattern": {"(": 2}}, {}, "pattern '\\(' is invalid"),
        ({"r": 8}, {}, "has rank 4, but the config says 8"),
        ({"use_dora": True}, {}, "should have .*magnitude_vector"),
        ({}, {f"{QUERY}.lora_A.weight": (4, 64)}, r"is \(192, 64\), but the model"),
        ({}, {f"{QUERY}.lora_A.weight": (3, 96)}, "the factors of"),
        ({}, {"model.layers.1.mlp.up_proj.lora_A.weight": (4, 96)}, r"has \['A'\]"),
        ({}, {"model.layers.2.input_layernorm.weight": (96,)}, "layers.2.* has no place"),
        ({}, {f"{EMBEDDING}.weight": (308, 96)}, r"is \(308, 96\), but the model"),
    ],
)
def test_an_adapter_that_we_cannot_follow_is_refused(tmp_path, checkpoint, keys, tensors, message):
    adapter = Adapter(tiny.BASE).linear(QUERY)
    adapter.keys |= keys
    for name, shape in tensors.items():
        adapter.draw(name, *shape)
    with pytest.raises(UserError, match=message):
        open_source(str(checkpoint()), adapter=adapter.write(tmp_path))


def test_a_pickled_or_missing_adapter_is_refused(tmp_path, checkpoint):
    with pytest.raises(UserError, match=r"there is no .*adapter_config\.json"):
        open_source(str(checkpoint()), adapter=str(tmp_path))
    Adapter(tiny.BASE).linear(QUERY).write(tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UserError, match=r"has no adapter_model\.safetensors"):
        open_source(str(checkpoint()), adapter=str(tmp_path))
