"""Whole models against transformers, on any number of ranks and hosts."""

import numpy as np
import pytest

from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.resolve import resolve
from spmd.kernels import reference
from spmd.kernels.backend import Segment
from spmd.parallel.builder import build_program
from spmd.parallel.shard import Shard
from support import deci_forward, jobs, tiny
from support.backends import first_device
from support.dllama_files import write_m, write_t
from support.gguf_files import Kind, write_gguf
from support.jobs import thorough

# Logits of the tiny models are about 1 in size. The f16 KV cache is the only rounding we add.
TOLERANCE = 5e-3
BEYOND_GGUF = {"qwen2-window", "qwen3-moe-mixed", "deci-odd", "gelu", "ministral"}


def error(logits, name):
    if name.startswith("deci"):
        return np.abs(logits - deci_forward.logits(tiny.CONFIGS[name], tiny.TOKENS))
    return np.abs(logits[tiny.KEPT] - np.load(jobs.GOLDEN / f"{name}.npy"))


def check_models(files, **launch):
    found = jobs.logits([(file, tiny.TOKENS) for file in files.values()], **launch)
    errors = {name: error(logits, name).max() for name, logits in zip(files, found, strict=True)}
    assert max(errors.values()) < TOLERANCE, errors


def check_tiny_models(model_file, **launch):
    check_models({name: model_file(name) for name in tiny.CONFIGS}, **launch)


@pytest.mark.parametrize("ranks", [thorough(1), 3])
def test_gguf_files_agree_with_transformers(tmp_path, ranks):
    names = set(tiny.CONFIGS) - BEYOND_GGUF
    paths = {
        n: write_gguf(tmp_path / f"{n}.gguf", tiny.CONFIGS[n], parts=ranks) for n in sorted(names)
    }
    check_models({name: resolve(str(path)) for name, path in paths.items()}, ranks=ranks)


@pytest.mark.thorough
def test_distributed_llama_files_agree_with_transformers(tmp_path):
    names, tokenizer = ("llama", "llama3", "qwen3", "qwen3-moe"), write_t(tmp_path / "tokens.t")
    paths = {name: write_m(tmp_path / f"{name}.m", tiny.CONFIGS[name]) for name in names}
    files = {name: resolve(str(path), tokenizer=str(tokenizer)) for name, path in paths.items()}
    check_models(files, ranks=3)


def test_deci_agrees_with_llama_cpp(tmp_path):
    golden = np.load(jobs.GOLDEN / "deci-llama-cpp.npz")
    model = resolve(str(write_gguf(tmp_path / "deci.gguf", tiny.CONFIGS["deci"], Kind.F32)))
    (logits,) = jobs.logits([(model, golden["tokens"].tolist())], ranks=3)
    found = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[golden["positions"]]
    np.testing.assert_allclose(found, golden["log_probabilities"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("ranks", [None, thorough(1), 2, 3, thorough(5), thorough(8)])
def test_tiny_models_agree_with_transformers(model_file, ranks):
    check_tiny_models(model_file, ranks=ranks)


@pytest.mark.parametrize(
    ("ranks", "device", "cluster"),
    [
        (None, "opencl", {}),
        (3, "cpu,opencl,opencl", {}),
        thorough(5, "opencl", {"stages": 2, "experts": "whole"}),
    ],
    ids=str,
)
def test_tiny_models_agree_on_opencl(model_file, ranks, device, cluster):
    first_device()
    check_tiny_models(model_file, ranks=ranks, device=device, cluster=cluster)


def test_ranks_with_no_share_at_all_still_take_part(tmp_path):
    narrow = {"num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 32}
    model = resolve(str(tiny.write_checkpoint(tmp_path / "model", tiny.BASE | narrow)), "f16")
    (alone,), (split,) = (jobs.logits([(model, list(range(32)))], ranks=n) for n in (1, 3))
    np.testing.assert_allclose(split, alone, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("ranks", "cluster"),
    [
        (2, {"plan": "pipeline"}),
        thorough(8, {"plan": "pipeline"}),  # more ranks than sublayers
        (5, {"stages": 2, "experts": "whole"}),
        thorough(8, {"experts": "whole"}),
        (3, {"stages": 2, "collectives": "direct", "wire": "f32"}),  # one stage has a network
        thorough(3, {"collectives": "mpi"}),
        thorough(3, {"collectives": "ring", "wire": "f32"}),
    ],
    ids=str,
)
def test_every_way_to_split_agrees_with_transformers(model_file, ranks, cluster):
    check_tiny_models(model_file, ranks=ranks, cluster=cluster)


@pytest.mark.alone
@pytest.mark.parametrize("slots", [[1] * 2, [2, 1, 2], thorough([1] * 8)], ids=str)
def test_tiny_models_agree_across_hosts(model_file, slots):
    with jobs.network(slots) as launch:
        check_tiny_models(model_file, launch=launch, cluster={"wire": "f32"})


@pytest.mark.parametrize(
    ("name", "quant"),
    [("llama", "bf16"), ("llama", "q8_0"), ("llama", "q4_0"), ("deci", "q5"), ("mixtral", "q4")],
)
def test_other_formats_agree_with_the_numpy_reference(model_file, monkeypatch, name, quant):
    manifest = Manifest.read(model_file(name, quant))
    spec, shard = manifest.spec, Shard.whole(manifest.header)
    model = reference.Reference(build_program(shard), map_parts(manifest, shard.parts()))
    batch = [Segment(tiny.TOKENS, 0, [range(5)] * len(spec.cache_groups), 150)]
    expected = model.run(batch)[:, : spec.vocabulary]
    monkeypatch.setattr(reference, "quantize_activations", lambda x: x)
    rounding = np.abs(model.run(batch)[:, : spec.vocabulary] - expected).mean()

    (logits,) = jobs.logits([(manifest.path, tiny.TOKENS)], ranks=3)
    # Once one activation rounds the other way, later ones differ by up to the rounding itself.
    assert np.abs(logits - expected)[0].max() < TOLERANCE
    assert np.abs(logits - expected).mean() < max(rounding, TOLERANCE)
    if quant in ("bf16", "q8_0"):
        assert error(logits, "llama").mean() < 0.03


def test_the_tolerance_catches_a_wrong_rope_and_swapped_heads(tmp_path):
    config, name = tiny.CONFIGS["llama3"], "model.layers.1.self_attn.q_proj.weight"
    weights = tiny.weights(config)
    heads = weights[name].reshape(6, 2, 32, -1)
    mistakes = [
        (config | {"rope_scaling": None}, weights),
        (config | {"rope_theta": 11000.0}, weights),
        (config, weights | {name: heads.transpose(0, 2, 1, 3).reshape(384, -1)}),  # adjacent pairs
        (config, weights | {name: heads[[1, 0, 2, 3, 4, 5]].reshape(384, -1)}),
    ]
    folders = [tiny.write_checkpoint(tmp_path / str(n), *each) for n, each in enumerate(mistakes)]
    for logits in jobs.logits([(resolve(str(folder), "f16"), tiny.TOKENS) for folder in folders]):
        assert error(logits, "llama3").max() > 20 * TOLERANCE


def test_the_tolerance_catches_each_newer_feature_left_out(tmp_path):
    changes = {
        "smollm3": {"no_rope_layers": [1] * 4},
        "ministral": {"layer_types": None},
        "ministral3": {
            "rope_parameters": tiny.YARN | tiny.QUERY_SCALING | {"llama_4_scaling_beta": 0}
        },
        "granite4": {"position_embedding_type": "nope"},
        "gelu": {"hidden_act": "silu"},
    }
    folders = [tiny.write_checkpoint(tmp_path / n, tiny.CONFIGS[n] | c) for n, c in changes.items()]
    found = jobs.logits([(resolve(str(folder), "f16"), tiny.TOKENS) for folder in folders])
    for name, logits in zip(changes, found, strict=True):
        assert error(logits, name).max() > 20 * TOLERANCE, name
