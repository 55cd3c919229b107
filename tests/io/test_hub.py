"""Sources on a stand-in Hub. Each must give what the same files give from a folder."""

import itertools
import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType as Kind
from huggingface_hub import constants, hf_hub_download

import spmd
from spmd.errors import UserError
from spmd.io.model_file import Manifest
from spmd.io.outline import outline
from spmd.io.repack import repack
from spmd.io.resolve import resolve
from spmd.io.sources import download, hub_file
from spmd.io.sources.opening import open_source, open_text
from spmd.topology import limits
from support import jobs, tiny
from support.gguf_files import write_gguf
from support.hub import TOKEN

DEEP = tiny.BASE | {"num_hidden_layers": 8, "dtype": "bfloat16"}
STREAMING_REPACK = """
from spmd.io.sources import download
from spmd.repack import main
download.MAX_KEPT_BYTES = 0
main()
"""


@pytest.fixture(autouse=True)
def models(fresh_cache, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE", fresh_cache)
    return Path(fresh_cache, "models")


@pytest.fixture
def large(monkeypatch):
    """Makes a tiny model count as large, with ranges that end within rows."""
    monkeypatch.setattr(download, "MAX_KEPT_BYTES", 0)
    monkeypatch.setattr(download, "RANGE_BYTES", 70_001)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("deep") / "model", DEEP)


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    (folder / "Q8_0").mkdir()
    (folder / "config.json").write_text("{}")
    write_gguf(folder / "m-Q4_0.gguf", kind=Kind.Q4_0)
    write_gguf(folder / "Q8_0" / "m-Q8_0.gguf", kind=Kind.Q8_0, parts=3)
    return folder


def content(name, *flags):
    return Manifest.read(resolve(str(name), *flags)).content_id


def weight_bytes(folder):
    return sum(f.stat().st_size for f in folder.rglob("*") if f.suffix in (".safetensors", ".gguf"))


def fail_after(hub, size):
    hub.sent.clear()
    hub.allow = lambda wanted: wanted if hub.bytes_sent < size else None


def mend(hub):
    hub.sent.clear()
    hub.allow = lambda wanted: wanted


def test_gguf_names_give_their_files_and_then_need_no_hub(hub, ggufs):
    commit = hub.push("o/r", ggufs)
    hub.push("o/r", ggufs / "Q8_0", "refs/pr/1")
    whole, split = content(ggufs / "m-Q4_0.gguf"), content(next(ggufs.glob("Q8_0/*")))
    names = dict.fromkeys(["o/r:q4_0", f"{hub.url}/o/r/blob/{commit}/m-Q4_0.gguf"], whole)
    names |= dict.fromkeys(["o/r", "o/r/Q8_0/m-Q8_0-00002-of-00003.gguf", "o/r@refs/pr/1"], split)
    for _ in "cold", "warm":
        hub.requests.clear()
        assert {name: content(name) for name in names} == names
    assert not hub.requests
    assert Manifest.read(resolve("hf.co/o/r:Q4_0")).provenance == ("o/r:Q4_0", commit, None)


def test_a_file_is_known_by_its_first_bytes(ggufs, tmp_path):
    blob = shutil.copy(ggufs / "m-Q4_0.gguf", tmp_path / "sha256-0123")
    assert content(blob) == content(ggufs / "m-Q4_0.gguf")
    assert outline(str(blob), None, None, None).quant == "as stored"


def test_plans_and_tokenizers_fetch_only_headers(hub, ggufs, deep):
    hub.push("o/r", ggufs)
    hub.push("o/deep", deep)
    file = ggufs / "m-Q4_0.gguf"
    assert outline("o/deep", "q4", None, None) == outline(str(deep), "q4", None, None)
    assert outline("o/r:Q4_0", None, None, None) == outline(str(file), None, None, None)
    assert hub.bytes_sent < 30_000 < file.stat().st_size / 4
    for name, local in ("o/r:Q4_0", file), (f"{hub.url}/o/deep/blob/main/tokenizer.json", deep):
        assert open_text(name)[:2] == open_text(str(local))[:2]
    assert not hub.cached_weights()


def test_a_push_outdates_no_repack_and_moves_no_ref(hub, ggufs, tmp_path):
    first = hub.push("o/r", folder := shutil.copytree(ggufs, tmp_path / "repo"))
    path = resolve("o/r:Q4_0")
    (folder / "README.md").write_text("new")
    second = hub.push("o/r", folder)
    outline("o/r:Q4_0", None, None, None)
    assert Manifest.read(resolve("o/r:Q8_0")).provenance.revision == second
    assert resolve("o/r:Q4_0") == path
    assert (hub.cache / "models--o--r" / "refs" / "main").read_text() == first
    hf_hub_download("o/r", "README.md")
    hub.sent.clear()
    assert Manifest.read(resolve("o/r:Q4_0")).provenance.revision == second
    assert not path.exists() and not hub.sent  # the file itself is the same


def test_a_small_download_is_kept_and_serves_offline(hub, checkpoint, tmp_path, monkeypatch):
    repo = shutil.copytree(checkpoint("qwen3.5"), tmp_path / "repo")
    index = json.loads((repo / "model.safetensors.index.json").read_text())
    index["weight_map"]["model.visual.pos_embed.weight"] = "vision.safetensors"
    (repo / "model.safetensors.index.json").write_text(json.dumps(index))
    (repo / "vision.safetensors").write_text("large")
    hub.push("o/r", repo)
    assert content("o/r", "f16") == content(repo, "f16")
    assert hub.cached_weights() == sorted(f.name for f in repo.glob("model*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert content("o/r", "bf16") == content(repo, "bf16")
    with pytest.raises(UserError, match=r"could not be downloaded.*offline"):
        resolve("o/r:Q4_0")


def test_offline_a_cached_quant_does_not_pass_for_the_default(hub, ggufs, monkeypatch):
    hub.push("o/r", ggufs)
    hf_hub_download("o/r", "m-Q4_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert content("o/r:Q4_0") == content(ggufs / "m-Q4_0.gguf")
    with pytest.raises(UserError, match="offline"):
        resolve("o/r")


def cut_short(repo):
    file = repo / "model-00002-of-00002.safetensors"
    file.write_bytes(file.read_bytes()[:-1])


def configure(**changes):
    return lambda repo: (repo / "config.json").write_text(json.dumps(DEEP | changes))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("o/other", None, "neither a path here nor a model on the Hub.*hf auth login"),
        ("o/r@v2", None, "no branch, tag or commit v2"),
        ("o/r:Q4_K_M", None, "no GGUF file.*--quant"),
        ("o/r", configure(model_type="bert"), "bert"),
        ("o/r", configure(num_hidden_layers=9), "there is no tensor model.layers.8"),
        ("o/r", cut_short, "00002.safetensors is not a valid safetensors file"),
        ("o/r", lambda repo: next(repo.glob("*-00002-of*")).unlink(), "has no model-00002"),
        ("o/r", lambda repo: (repo / "tokenizer.json").unlink(), "--tokenizer"),
    ],
)
def test_refusals_come_before_the_weights(hub, deep, tmp_path, name, change, message):
    repo = shutil.copytree(deep, tmp_path / "repo")
    if change:
        change(repo)
    hub.push("o/r", repo)
    with pytest.raises(UserError, match=message):
        resolve(name)
    assert hub.bytes_sent < weight_bytes(deep) / 20


def test_a_model_too_large_for_the_cluster_is_not_downloaded(hub, deep, monkeypatch):
    hub.push("o/r", deep)
    monkeypatch.setattr(limits, "granted_memory", lambda: 1e5)
    with pytest.raises(UserError, match="does not fit"):
        spmd.LLM("o/r", device="cpu")
    assert hub.bytes_sent < weight_bytes(deep) / 20


def test_a_gated_repo_says_how_to_log_in(hub, ggufs, deep, large, monkeypatch):
    for name, folder in ("o/gguf", ggufs), ("o/deep", deep):
        hub.push(name, folder)
        hub.gated.add(name)
        with pytest.raises(UserError, match=f"{name} is gated.*hf auth login"):
            resolve(name)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert content("o/gguf:Q4_0") == content(ggufs / "m-Q4_0.gguf")


@pytest.mark.parametrize("name", ["llama", "qwen3-moe", "qwen3.5"])
def test_a_large_source_is_fetched_once_and_not_kept(hub, checkpoint, large, name):
    hub.push("o/r", checkpoint(name))
    source = open_source("o/r")
    hub.sent.clear()
    repack(source, out := hub.cache.parent / "out.h5", "f16")
    assert Manifest.read(out).content_id == content(checkpoint(name), "f16")
    assert hub.bytes_sent < 1.01 * weight_bytes(checkpoint(name)) and not hub.cached_weights()


def test_the_users_own_download_is_used_and_stays(hub, deep, large):
    hub.push("o/r", deep)
    hf_hub_download("o/r", own := "model-00001-of-00002.safetensors")
    hub.sent.clear()
    assert content("o/r", "f16") == content(deep, "f16")
    assert hub.cached_weights() == [own] and own not in {path for path, *_ in hub.sent}


def test_broken_connections_and_a_server_without_ranges(hub, ggufs, large, monkeypatch):
    hub.push("o/r", ggufs)
    turns = itertools.cycle([1, 2, 3])
    hub.allow = lambda wanted: -(-wanted // next(turns))
    assert content("o/r:Q8_0") == content(next(ggufs.glob("Q8_0/*")))
    mend(hub)
    hub.has_ranges = False
    assert content("o/r:Q4_0") == content(ggufs / "m-Q4_0.gguf")
    monkeypatch.setattr(hub_file, "MAX_HEADER_BYTES", 20_000)
    with pytest.raises(UserError, match="hf download o/r"):
        resolve("o/r/m-Q4_0.gguf")


def test_free_space_is_checked_first_and_decides_what_is_kept(hub, deep, models, monkeypatch):
    hub.push("o/r", deep)
    size = resolve(str(deep), "f16").stat().st_size
    before, disk = set(models.iterdir()), SimpleNamespace()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    for disk.free, message in (size // 2, "No space left.* MB are free"), (size, "make room"):
        with pytest.raises(UserError, match=message):
            resolve("o/r", "f16")
    assert hub.bytes_sent < size / 10 and set(models.iterdir()) == before
    disk.free = size * 3 // 2
    assert content("o/r", "f16") == content(deep, "f16") and not hub.cached_weights()


def test_a_killed_repack_goes_on_to_the_same_bytes(hub, deep, large, tmp_path):
    hub.push("o/r", deep)
    out, size = tmp_path / "out" / "model.h5", weight_bytes(deep)
    repack(open_source("o/r"), tmp_path / "whole.h5", "q8_0")
    stalled, killed = threading.Event(), threading.Event()

    def allow(wanted):
        if hub.bytes_sent > 0.7 * size:
            stalled.set()
            killed.wait(60)
        return 0 if killed.is_set() else wanted

    hub.sent.clear()
    hub.allow = allow
    command = jobs.python("-c", STREAMING_REPACK, "o/r", out, "--quant", "q8_0")
    with jobs.started(command) as process:
        assert stalled.wait(60)
        process.kill()
        killed.set()
    mend(hub)
    repack(open_source("o/r"), out, "q8_0")
    assert out.read_bytes() == (tmp_path / "whole.h5").read_bytes()
    assert hub.bytes_sent < 0.65 * size and list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("change", ["nothing", "quant", "revision", "partial file"])
def test_an_unfinished_file_is_used_only_for_the_same_repack(hub, deep, large, tmp_path, change):
    hub.push("o/r", deep)
    out, quant = tmp_path / "model.h5", "bf16" if change == "quant" else "f16"
    fail_after(hub, 0.7 * weight_bytes(deep))
    with pytest.raises(UserError, match="could not be downloaded"):
        repack(open_source("o/r"), out, "f16")
    if change == "revision":
        halved = {name: values / 2 for name, values in tiny.weights(DEEP).items()}
        hub.push("o/r", deep := tiny.write_checkpoint(tmp_path / "new", DEEP, halved))
    if change == "partial file":
        (partial := tmp_path / ".model.h5.partial").write_bytes(partial.read_bytes()[:100_000])
    mend(hub)
    repack(open_source("o/r"), out, quant)
    assert Manifest.read(out).content_id == content(deep, quant)
    assert (hub.bytes_sent < weight_bytes(deep) * 0.7) == (change == "nothing")


def test_the_cache_drops_an_unfinished_file_of_an_older_revision(
    hub, deep, large, models, tmp_path
):
    hub.push("o/r", repo := shutil.copytree(deep, tmp_path / "repo"))
    fail_after(hub, 0.7 * weight_bytes(deep))
    with pytest.raises(UserError):
        resolve("o/r", "f16")
    assert len(list(models.glob(".*.partial"))) == 1
    (repo / "README.md").write_text("new")
    hub.push("o/r", repo)
    mend(hub)
    assert [resolve("o/r", "f16")] == list(models.iterdir())
