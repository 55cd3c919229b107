"""Models with recurrent layers over long sequences, and from llama.cpp's own files.

Their short sequences are in test_logits.py, with every other family's.
"""

import subprocess

import gguf
import numpy as np
import pytest

from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.parts import Part
from spmd.io.resolve import resolve
from support import jobs, tiny
from support.backends import first_device
from support.converter import converted
from support.jobs import thorough

TOLERANCE = 5e-3  # as in test_logits.py


def errors(cases, **launch):
    """The worst error of each (name, model file)."""
    found = jobs.logits([(file, tiny.LONG_TOKENS) for _, file in cases], **launch)
    return [
        np.abs(logits[tiny.LONG_KEPT] - np.load(jobs.GOLDEN / f"{name}-long.npy")).max()
        for (name, _), logits in zip(cases, found, strict=True)
    ]


@pytest.mark.parametrize(
    ("ranks", "device", "cluster"),
    [
        (5, "cpu", {}),  # more ranks than key heads
        *(thorough(ranks, "cpu", {}) for ranks in (1, 2, 3, 8)),
        thorough(5, "cpu", {"stages": 2}),
        thorough(3, "cpu", {"exact": True}),
        (1, "opencl", {}),
        *(thorough(ranks, "opencl", {}) for ranks in (2, 3, 5, 8)),
    ],
    ids=str,
)
def test_long_sequences_agree_with_transformers(model_file, ranks, device, cluster):
    if device == "opencl":
        first_device()
    cases = [(name, model_file(name)) for name in tiny.RECURRENT]
    assert max(errors(cases, ranks=ranks, device=device, cluster=cluster)) < TOLERANCE


def test_the_tolerance_catches_a_wrong_decay_and_a_wrong_order_of_heads(tmp_path):
    config = tiny.CONFIGS["qwen3.5"] | {"dtype": "float32"}
    weights, module = tiny.weights(config), "model.layers.0.linear_attn."
    logs, keys = weights[f"{module}A_log"], weights[f"{module}in_proj_qkv.weight"]
    conv = weights[f"{module}conv1d.weight"]

    def tiled(rows, start=0):
        """Each value head moves whole, and only its key head changes."""
        heads = rows[start:].reshape(2, 3, -1, *rows.shape[1:]).swapaxes(0, 1)
        return np.concatenate([rows[:start], heads.reshape(rows[start:].shape)])

    per_head = "A_log", "dt_bias", *(f"in_proj_{letter}.weight" for letter in "zba")
    moved = {name: tiled(weights[module + name]) for name in per_head}
    moved |= {"in_proj_qkv.weight": tiled(keys, 128), "conv1d.weight": tiled(conv, 128)}
    moved["out_proj.weight"] = tiled(weights[f"{module}out_proj.weight"].T).T
    mistakes = [
        {"A_log": logs + np.float32(0.3)},
        {"A_log": np.maximum(logs, -5)},  # only the heads that remember for hundreds of positions
        {"dt_bias": np.zeros_like(logs)},
        {"conv1d.weight": conv[..., ::-1]},
        moved,
    ]
    cases = []
    for n, mistake in enumerate(mistakes):
        changed = weights | {module + k: np.ascontiguousarray(v) for k, v in mistake.items()}
        folder = tiny.write_checkpoint(tmp_path / str(n), config, changed)
        cases.append(("qwen3.5", resolve(str(folder), "f16")))
    assert min(errors(cases)) > 10 * TOLERANCE


@pytest.mark.thorough
def test_the_files_of_llama_cpps_converter_agree_with_transformers(tmp_path):
    paths = {name: converted(tmp_path / name, name, tiny.CONFIGS[name]) for name in tiny.RECURRENT}
    cases = [(name, resolve(str(path))) for name, path in paths.items()]
    assert max(errors(cases, ranks=3)) < TOLERANCE


@pytest.mark.thorough
@pytest.mark.parametrize("name", tiny.RECURRENT)
def test_llama_cpps_quantized_files_keep_their_values(tmp_path, name):
    """llama.cpp's own dequantisation of the file must give the same model."""
    if not (quantize := jobs.PEERS / "bin/llama-quantize").exists():
        pytest.skip("needs llama.cpp; run benchmarks/tools/build-llama-cpp")
    wide = {"hidden_size": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    wide |= {"head_dim": 128, "intermediate_size": 256}
    wide |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    path = converted(tmp_path / name, name, tiny.CONFIGS[name] | wide)
    quantized, plain = tmp_path / "quantized.gguf", tmp_path / "plain.gguf"
    subprocess.run([quantize, path, quantized, "Q4_K_M"], check=True)
    subprocess.run([quantize, "--allow-requantize", quantized, plain, "F32"], check=True)
    kinds = [
        {each.tensor_type.name for each in gguf.GGUFReader(p).tensors} for p in (quantized, plain)
    ]
    assert kinds[0] >= {"Q4_K", "Q6_K"} and kinds[1] == {"F32"}
    files = [Manifest.read(resolve(str(p))) for p in (quantized, plain)]
    ours, theirs = (map_parts(each, map(Part, each.header.tensors)) for each in files)
    for matrix in files[0].header.formats:
        np.testing.assert_allclose(ours[matrix].decode(), theirs[matrix].decode(), atol=1e-7)
