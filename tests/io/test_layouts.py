"""A model file says how its tensors are stored, and where they came from."""

import numpy as np
import pytest

from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.io.parts import Part
from spmd.io.repack import repack
from spmd.io.sources.opening import open_source
from spmd.io.summary import summarise
from spmd.models import tensors
from support import jobs, tiny

RELEASED = jobs.HERE.parent / "released/2f13395/wide-q4.h5"


def decoded(path):
    manifest = Manifest.read(path)
    parts = [Part(each) for each in manifest.header.tensors if each.columns]
    return {name: matrix.decode() for name, matrix in map_parts(manifest, parts).items()}


@pytest.mark.parametrize("version", [1, 2])
def test_another_panel_heuristic_does_not_misread_a_file(model_file, monkeypatch, version):
    path = RELEASED if version == 1 else model_file("llama", "q4")
    expected, manifest = decoded(path), Manifest.read(path)
    monkeypatch.setattr(tensors, "PANEL_WIDTHS", (160, 256))
    monkeypatch.setattr(tensors, "MIN_PANELS", 1)
    assert manifest.version == version and manifest.spec.tensors() != manifest.header.tensors
    np.testing.assert_equal(decoded(path), expected)


def test_a_file_with_other_panels_runs_on_several_ranks(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "PANEL_WIDTHS", (64,))
    monkeypatch.setattr(tensors, "MIN_PANELS", 1)
    repack(open_source(str(checkpoint("qwen3-moe"))), tmp_path / "model.h5", "f16")
    assert (
        Manifest.read(tmp_path / "model.h5").header.layouts["layers.0.expert_up"].interleave == 64
    )
    (logits,) = jobs.logits([(tmp_path / "model.h5", tiny.TOKENS)], ranks=2)
    np.testing.assert_allclose(logits[tiny.KEPT], np.load(jobs.GOLDEN / "qwen3-moe.npy"), 0, 5e-3)


def test_a_local_source_is_recorded_by_its_name_alone(model_file):
    assert summarise(Manifest.read(model_file("qwen3")))["source"] == "qwen3"
    assert summarise(Manifest.read(RELEASED))["source"] == "not recorded"


def test_a_hub_source_is_recorded_with_its_commit(model_file):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source, revision, _ = Manifest.read(model_file(repo, "q4")).provenance
    assert source == repo and len(bytes.fromhex(revision)) == 20
