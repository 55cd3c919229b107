"""A GGUF file that mixes the low-bit types, as the popular ones do."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from spmd.io.resolve import resolve
from support import jobs, tiny
from support.gguf_files import write_gguf

SOME = ["Q2_K", "MXFP4", "IQ3_XXS", "IQ2_XS", "IQ1_M", "NVFP4"]
OTHERS = ["Q3_K", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ2_S", "IQ2_XXS", "IQ1_S"]
WIDTHS = {"hidden_size": 256, "num_attention_heads": 8, "moe_intermediate_size": 512}
CONFIG = tiny.CONFIGS["qwen3-moe"] | WIDTHS | {"num_experts": 3, "vocab_size": 320}


def with_small_nvfp4(path):
    """Random scales of NVFP4 reach 448, and would drown every other tensor's part in the result."""
    reader = gguf.GGUFReader(path, "r+")
    for tensor in reader.tensors:
        if tensor.tensor_type == Kind.NVFP4:
            tensor.data.reshape(-1, 36)[:, :4] &= 3
    reader.data.flush()
    return path


def dequantized(path, out):
    """The same model in F32, by the gguf package's own arithmetic."""
    tensors = gguf.GGUFReader(path).tensors
    copy = gguf.GGUFReader(write_gguf(out, CONFIG, Kind.F32), "r+")
    for given, own in zip(tensors, copy.tensors, strict=True):
        own.data[:] = gguf.quants.dequantize(given.data, given.tensor_type)
    copy.data.flush()
    return out


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (SOME, {}),
        jobs.thorough(OTHERS + SOME, {}),
        jobs.thorough(OTHERS + SOME, {"device": "opencl"}),
    ],
    ids=["some", "all", "all on OpenCL"],
)
def test_it_gives_the_logits_of_its_values_on_any_ranks(tmp_path, names, options):
    path = write_gguf(tmp_path / "mixed.gguf", CONFIG, [Kind[name] for name in names])
    plain = dequantized(with_small_nvfp4(path), tmp_path / "plain.gguf")
    mixed, plain = ((resolve(str(each)), tiny.TOKENS[:40]) for each in (path, plain))
    alone, expected = jobs.logits([mixed, plain], **options)
    (split,) = jobs.logits([mixed], ranks=3, **options)
    (exact,) = jobs.logits([mixed], ranks=3, cluster={"exact": True}, **options)
    np.testing.assert_array_equal(exact, alone)
    for found in (alone, split):  # activations are rounded to 8 bits
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
