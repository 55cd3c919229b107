"""Renewing cached repacks."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from spmd.io import resolve as resolving
from spmd.io.model_file import Manifest
from spmd.io.resolve import replaced_content_ids, resolve
from support import batches, jobs

RELEASED = Path(__file__).parents[1] / "released" / "2f13395"
OLD_MODEL = RELEASED / "mixture-q4.h5"


@pytest.fixture
def models(fresh_cache, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE", fresh_cache)
    Path(fresh_cache, "models").mkdir()
    return Path(fresh_cache, "models")


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def released_copy(models, state):
    """Puts a model where 2f13395 cached the f16 repack of a source that is called "model"."""
    if isinstance(state, Path):
        files = sorted(state.iterdir())
        state = [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    key = hashlib.sha256(repr((state, None, None, 1)).encode()).hexdigest()[:12]
    return Path(shutil.copy(OLD_MODEL, models / f"model-f16-{key}.h5"))


def test_a_new_converter_renews_only_that_source_and_flags(models, source, tmp_path, monkeypatch):
    namesake = shutil.copytree(source, tmp_path / "other" / "model")
    others = {released_copy(models, namesake), resolve(str(source), "q8_0")}
    others |= {resolve(str(source), "f16", rope_theta=5e5)}
    released_copy(models, source)
    first = resolve(str(source), "f16")
    assert set(models.iterdir()) == {first, *others}
    ids = {Manifest.read(each).content_id for each in (OLD_MODEL, first)}
    monkeypatch.setattr(resolving, "CONVERTER_VERSION", resolving.CONVERTER_VERSION + 1)
    second = resolve(str(source), "f16")
    assert second != first and set(models.iterdir()) == {second, *others}
    assert set(replaced_content_ids(second)) == ids


def test_changed_files_replace_the_copy_once_the_new_one_is_whole(models, source, monkeypatch):
    first = resolve(str(source), "f16")
    (source / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("spmd.io.repack._convert", lambda *_: 1 / 0)
        resolve(str(source), "f16")
    assert list(models.iterdir()) == [first]
    second = resolve(str(source), "f16")
    assert list(models.iterdir()) == [second] != [first] and not replaced_content_ids(second)


def test_a_newer_revision_replaces_older_ones(models, source, hub):
    for revision in ("first", "second", "third"):
        (source / "README.md").write_text(revision)
        commit = hub.push("owner/model", source)
        hf_hub_download("owner/model", "config.json")
        if revision == "first":
            released_copy(models, ("owner/model", commit))
            other = released_copy(models, ("another/model", commit))
            continue
        path = resolve("owner/model", "f16")
        assert set(models.iterdir()) == {path, other} and not replaced_content_ids(path)
        assert Manifest.read(path).provenance == ("owner/model", commit, None)


def test_a_job_resumes_on_a_renewed_repack_until_the_source_changes(models, source, tmp_path):
    old = released_copy(models, source)
    for name in ("half.jsonl", "half.jsonl.job"):
        shutil.copy(RELEASED / name, tmp_path)
    files = "--input", RELEASED / "in.jsonl", "--output", tmp_path / "half.jsonl"
    flags = "--model", source, "--quant", "f16", "--top-k", 20, "--repetition-penalty", 1, "--json"
    command = jobs.python("-m", "spmd.infer", *files, *flags)
    assert json.loads(jobs.run(command).stdout)["resumed"] == 4
    assert batches.count_results(tmp_path / "half.jsonl") == 8 and not old.exists()
    (source / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    assert "another model" in jobs.refusal(command)
