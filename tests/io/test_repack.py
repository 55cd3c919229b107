import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from spmd.errors import UserError
from spmd.io import repack as repacking
from spmd.io.mapping import map_parts
from spmd.io.mixes import count_weights, default_quant
from spmd.io.model_file import Manifest, checksummed_pieces
from spmd.io.parts import Part
from spmd.io.repack import repack
from spmd.io.resolve import resolve
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.opening import open_source
from spmd.io.sources.stored import Stored
from support import tiny


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_every_weight_is_stored_in_its_place(checkpoint, tmp_path, monkeypatch, name):
    monkeypatch.setattr(repacking, "CHUNK_WEIGHTS", 1000)
    source = open_source(str(checkpoint(name)))
    repack(source, tmp_path / "model.h5", "bf16")
    tensors = list(source.spec.tensors())
    mapped = map_parts(Manifest.read(tmp_path / "model.h5"), map(Part, tensors))
    for tensor in tensors:
        stored = mapped[tensor.name].decode() if tensor.columns else mapped[tensor.name].copy()
        rows = [
            tensor.stored_row(n, row) for n in range(tensor.stacked) for row in tensor.rows.places()
        ]
        places = np.ix_(rows, *([tensor.columns.places()] if tensor.columns else []))
        expected = [each.read(range(len(each.rows))) for each in source.tensors[tensor.name]]
        np.testing.assert_array_equal(stored[places], np.concatenate(expected))
        stored[places] = 0
        assert not stored.any()


def test_checksums_cover_the_weights(model_file):
    data, manifest = model_file().read_bytes(), Manifest.read(model_file())
    pieces = [data[at : at + size] for _, (at, size) in checksummed_pieces(manifest.extents)]
    with h5py.File(model_file()) as file:
        assert file["checksums"][()].tolist() == list(map(xxhash.xxh3_64_intdigest, pieces))


def test_an_interrupted_repack_keeps_the_old_file_and_leaves_no_other(
    checkpoint, model_file, tmp_path, monkeypatch
):
    out = shutil.copy(model_file(), tmp_path / "model.h5")
    source = open_source(str(checkpoint()))

    def interrupt(stored, rows):
        with pytest.raises(UserError, match="unfinished"):  # what a kill would leave
            Manifest.read(tmp_path / ".model.h5.partial")
        raise KeyboardInterrupt

    monkeypatch.setattr(Stored, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        repack(source, out, "q8_0")
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == model_file().read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"model_type": "qwen2"}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        (
            {"model_type": "mixtral", "num_key_value_heads": 2, "num_experts_per_tok": 9},
            "9 of 8 experts",
        ),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "has no low_freq_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* has no place"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 128}, r"is \(160, 96\), but the model.s settings say \(128, 96\)"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(tmp_path, change, message):
    folder = tiny.write_checkpoint(tmp_path / "model", tiny.BASE | change, tiny.weights(tiny.BASE))
    with pytest.raises(UserError, match=message):
        open_source(str(folder))


@pytest.mark.parametrize("name", ["model.norm.weight", "lm_head.weight"])
def test_weights_that_are_not_numbers_are_refused(tmp_path, name):
    tensors = tiny.weights(tiny.BASE)
    tensors[name][5] = np.nan
    source = open_source(str(tiny.write_checkpoint(tmp_path / "model", tensors=tensors)))
    with pytest.raises(UserError, match="NaN"):
        repack(source, tmp_path / "model.h5", "q8_0")


def test_json_saved_on_windows_gives_the_same_model(checkpoint, model_file, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert (
        Manifest.read(resolve(str(folder), "f16")).content_id
        == Manifest.read(model_file()).content_id
    )


def test_the_cache_is_keyed_by_quant_and_source(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    first = resolve(str(folder), None)
    made = first.stat().st_mtime_ns
    (folder / "notes.txt").write_text("no part of the model")
    assert resolve(str(folder), None).stat().st_mtime_ns == made
    assert resolve(str(folder), "q4_0") != first
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7, "eos_token_id": [1, 2]}))
    text = Manifest.read(resolve(str(folder), None)).header.text
    assert (text.sampling.top_k, text.stop_ids) == (7, (1, 2, 256, 258))


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_model_file_is_refused(model_file, tmp_path_factory, fraction):
    path = shutil.copy(model_file(), tmp_path_factory.getbasetemp() / "cut.h5")
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(UserError, match=r"cut\.h5 is not a valid spmd model"):
        Manifest.read(path)


def test_a_newer_format_is_refused(model_file, tmp_path):
    path = shutil.copy(model_file(), tmp_path / "new.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(UserError, match="version 99; upgrade spmd"):
        Manifest.read(path)


def test_no_code_from_a_model_folder_is_run(tmp_path):
    config = tiny.CONFIGS["deci"] | {"auto_map": {"AutoConfig": "configuration.Config"}}
    folder = tiny.write_checkpoint(tmp_path / "model", config)
    for name in ("configuration.py", "__init__.py", "sitecustomize.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert Manifest.read(resolve(str(folder))).spec.family == "nemotron-nas"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "billions", "quant"),
    [
        ("llama-3.1-8b", 8.03, "q4"),
        ("qwen3-8b", 8.19, "q4"),
        ("qwen3-30b-a3b", 30.53, "q4"),
        ("qwen3.5-27b", 26.9, "q4"),
        ("qwen3.5-35b-a3b", 34.66, "q4"),
        ("nemotron-51b", 51.5, "q4"),
    ],
)
def test_real_configs_give_their_models_sizes(name, billions, quant):
    spec = read_spec(Path(__file__).parents[1] / "shapes" / name)
    bare = structs.replace(spec, mtp=None)  # transformers leaves out a multi-token head
    assert count_weights(bare) / 1e9 == pytest.approx(billions, abs=0.01)
    assert default_quant(spec) == quant


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_tied_config_yields_to_an_output_matrix_of_its_own(tmp_path, is_copy):
    tensors = tiny.weights(tiny.BASE)
    if is_copy:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    folder = tiny.write_checkpoint(
        tmp_path / "m", tiny.BASE | {"tie_word_embeddings": True}, tensors
    )
    assert open_source(str(folder)).spec.lm_head.tied == is_copy
