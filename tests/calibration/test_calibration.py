import hashlib
import shutil
import struct
from itertools import product
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.calibration import hessians
from spmd.calibration.allocation import ERRORS, share_bits
from spmd.calibration.choice import choose_calibration
from spmd.calibration.sublayers import LoadedSublayer
from spmd.errors import UserError
from spmd.io.cache_folder import cache_folder
from spmd.io.header import Header
from spmd.io.mapping import map_parts
from spmd.io.mixes import formats_for
from spmd.io.model_file import Manifest
from spmd.io.outline import outline
from spmd.io.repack import repack
from spmd.io.resolve import replaced_content_ids, resolve
from spmd.io.sources import download
from spmd.io.sources.opening import open_source
from spmd.io.sources.paths import source_files
from spmd.kernels.backend import Segment
from spmd.kernels.feedback import Feedback
from spmd.kernels.reference import Reference
from spmd.parallel.builder import build_program
from spmd.parallel.shard import Shard
from support import gguf_files, jobs, mtp_forward, tiny
from support import quantized as q
from support.jobs import thorough

WORDS = ["the", "a", "cat", "dog", "sees", "bites", "and", "then", "sleeps."]


def prose(seed, characters):
    return " ".join(np.random.default_rng(seed).choice(WORDS, characters))[:characters]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "text"
    path.write_text(prose(0, 2100))
    return path


def calibrated(source, quant, text=None, imatrix=None):
    return resolve(str(source), quant, calibration=choose_calibration(text, imatrix))


def predictions(path):
    """By the NumPy reference, on text that no calibration has seen."""
    manifest, tokens = Manifest.read(path), tiny.byte_tokenizer().encode(prose(1, 96)).ids
    shard, pages = Shard.whole(manifest.header), [range(3)] * len(manifest.spec.cache_groups)
    reference = Reference(build_program(shard), map_parts(manifest, shard.parts()))
    logits = reference.run([Segment(tokens, 0, pages, 96)])[:, : manifest.spec.vocabulary]
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def divergence(reference, path):
    return (reference * np.log(reference / predictions(path))).sum(1).mean()


def size(path):
    return Manifest.read(path).header.bytes_by_format().total()


QUICK = ["granite-moe", "qwen3.5-moe", "olmo2", "deci-odd", "odd-widths"]


@pytest.mark.parametrize("name", [*QUICK, *map(thorough, sorted(tiny.CONFIGS.keys() - QUICK))])
def test_calibration_loses_far_less_in_no_more_bytes(checkpoint, text, name):
    source = checkpoint(name)
    reference = predictions(calibrated(source, "f16"))
    plain, ours = calibrated(source, "q3"), calibrated(source, "q3", text)
    assert divergence(reference, ours) < 0.6 * divergence(reference, plain)
    assert 0.97 * size(plain) < size(ours) <= size(plain)


@pytest.mark.thorough
def test_a_gguf_file_is_calibrated_on_the_command_line(text, tmp_path):
    source, out = gguf_files.write_gguf(tmp_path / "model.gguf"), tmp_path / "model.h5"
    jobs.run(jobs.python("-m", "spmd.repack", source, out, "--quant", "q2", "--calibrate", text))
    found = jobs.infer(
        source, "--quant", "q2", "--calibrate", text, "--prompt", "a", "--max-tokens", 2, ranks=2
    )
    assert found
    cached = calibrated(source, "q2", text)
    assert Manifest.read(out).content_id == Manifest.read(cached).content_id
    reference = predictions(calibrated(source, None))
    assert divergence(reference, out) < divergence(reference, calibrated(source, "q3"))


def test_every_matrix_of_a_multi_token_head_gets_feedback_once(quantizer, text, tmp_path):
    config = mtp_forward.CONFIGS["moe"]
    source = open_source(str(tiny.write_checkpoint(tmp_path / "model", config)))
    tensors = source.spec.tensors()
    found = list(choose_calibration(text, None).open(source).jobs(quantizer, tensors))
    expected = [(each.name, expert) for each in tensors for expert in range(each.stacked)]
    assert sorted((job.tensor.name, job.expert) for job in found) == sorted(expected)
    without = {
        j.tensor.role for j in found if j.tensor.columns and not isinstance(j.weighting, Feedback)
    }
    assert source.spec.mtp and without <= {"router", "shared_router"}


def test_experts_that_the_text_never_reached_get_sound_weights(tmp_path):
    config = tiny.CONFIGS["granite-moe"] | {"num_local_experts": 16}
    source, text = tiny.write_checkpoint(tmp_path / "model", config), tmp_path / "text"
    text.write_text("a" * 1100)  # every row is alike, so few experts see any

    def experts(path):
        manifest = Manifest.read(path)
        weights = map_parts(manifest, Shard.whole(manifest.header).parts())
        for tensor in (each for each in manifest.header.tensors if each.experts):
            rows = weights[tensor.name].decode()
            for expert in range(tensor.experts):
                yield rows[tensor.stored_row(expert, np.arange(tensor.rows.length))]

    models = ("f16",), ("q4_0",), ("q4_0", text)
    for exact, plain, ours in zip(*(experts(calibrated(source, *m)) for m in models), strict=True):
        assert np.sum((ours - exact) ** 2) < 2 * np.sum((plain - exact) ** 2)


@given(st.integers(1, 9), st.integers(0, 300))
def test_a_hessian_is_positive_definite_and_nears_its_rows(tiles, count):
    rows = np.random.default_rng(count).standard_normal((count, 32 * tiles), np.float32)
    rows[:, :2], rows[:, 5] = rows[:, :1] * 1e4, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hessians, "MAX_SPAN", 128)
        hessian = hessians.Hessian(32 * tiles)
    hessian.add(rows)
    blocks = hessian.estimate()
    assert sum(map(len, blocks)) == 32 * tiles and max(map(len, blocks)) <= 128
    assert all(np.isfinite(span.gains).all() for span in hessian.feedback().spans)
    if count > 200:
        assert blocks[0][0, 1] == pytest.approx(rows[:, 0] @ rows[:, 1] / count, rel=0.15)


@given(st.integers(0, 999), st.sampled_from(["q2", "q3", "q4", "q5", "q6"]))
def test_bits_go_to_the_sensitive_matrices_within_the_mixs_bytes(checkpoint, seed, quant):
    source = open_source(str(checkpoint()))
    header = Header.new(source.spec, source.text.spec, quant, formats_for(source.spec, quant))
    values = np.random.default_rng(seed).lognormal(0, 2, len(header.formats))
    sensitivities = dict(zip(header.formats, values, strict=True))
    shared = Header.new(source.spec, source.text.spec, quant, share_bits(header, sensitivities))
    assert shared.bytes_by_format().total() <= header.bytes_by_format().total()
    for a, b in product((t for t in header.tensors if t.role in ("gate", "up")), repeat=2):
        if sensitivities[a.name] > sensitivities[b.name]:
            assert ERRORS[shared.formats[a.name]] <= ERRORS[shared.formats[b.name]]


def write_imatrix(path, source, is_legacy):
    """In GGUF's order of columns, every seventh of the first half is large. Expert 0 is unused."""
    entries = {}
    for tensor in (each for each in source.spec.tensors() if each.columns):
        squares = np.ones((tensor.stacked, tensor.columns.source_length), np.float32)
        squares[:, : squares.shape[1] // 2 : 7] = 300
        counts = np.full((tensor.stacked, 1), 1024, np.float32)
        counts[0] *= not tensor.experts
        entries[source.tensors[tensor.name][0].stored.offset] = squares * counts, counts
    names = {each.data_offset: each.name for each in gguf.GGUFReader(source.path).tensors}
    if is_legacy:
        with path.open("wb") as file:
            file.write(struct.pack("<i", len(entries)))
            for offset, (sums, _) in entries.items():
                name = names[offset].encode()
                file.write(struct.pack(f"<i{len(name)}sii", len(name), name, 2, sums.size))
                file.write((sums / 512).tobytes())
        return path
    writer = gguf.GGUFWriter(path, "imatrix")
    for offset, (sums, counts) in entries.items():
        writer.add_tensor(f"{names[offset]}.in_sum2", sums)
        writer.add_tensor(f"{names[offset]}.counts", counts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("is_legacy", [False, True])
def test_an_imatrix_spares_its_large_columns_in_a_checkpoint_too(checkpoint, tmp_path, is_legacy):
    converted = open_source(
        str(gguf_files.write_gguf(tmp_path / "m.gguf", tiny.CONFIGS["qwen3.5-moe"]))
    )
    imatrix = write_imatrix(tmp_path / "imatrix", converted, is_legacy)
    source = checkpoint("qwen3.5-moe")
    files = [Manifest.read(calibrated(source, *m)) for m in (["f16"], ["q2", None, imatrix])]
    exact, ours = (map_parts(each, Shard.whole(each.header).parts()) for each in files)
    for tensor in files[0].header.tensors:
        if tensor.role in ("delta_output", "expert_up", "expert_down", "query"):
            errors = np.square(ours[tensor.name].decode() - exact[tensor.name].decode()).mean(0)
            errors, order = (
                errors[tensor.columns.places()],
                converted.tensors[tensor.name][0].columns,
            )
            stored = np.arange(len(errors)) if order is None else order
            is_large = (stored % 7 == 0) & (stored < len(errors) // 2)
            assert errors[is_large].mean() < 0.6 * errors[~is_large].mean()
    with pytest.raises(UserError, match="must be this model's"):
        calibrated(checkpoint("llama"), "q2", None, imatrix)
    imatrix.write_bytes(imatrix.read_bytes()[:-99])
    with pytest.raises(UserError, match="cut short"):
        calibrated(source, "q2", None, imatrix)


def test_an_imatrix_of_a_deeper_model_is_refused(checkpoint, tmp_path):
    deeper = gguf_files.write_gguf(tmp_path / "m.gguf", tiny.BASE | {"num_hidden_layers": 8})
    imatrix = write_imatrix(tmp_path / "imatrix", open_source(str(deeper)), False)
    with pytest.raises(UserError, match="it has 8 layers"):
        calibrated(checkpoint(), "q2", None, imatrix)


@pytest.mark.parametrize("is_same", [True, False])
def test_an_interrupted_repack_goes_on_with_the_same_imatrix(hub, tmp_path, monkeypatch, is_same):
    monkeypatch.setattr(download, "MAX_KEPT_BYTES", 0)
    (folder := tmp_path / "repo").mkdir()
    file = gguf_files.write_gguf(folder / "m.gguf", tiny.BASE | {"num_hidden_layers": 8})
    hub.push("o/r", folder)
    first, second = (
        write_imatrix(tmp_path / f"imatrix{n}", open_source(str(file)), is_legacy)
        for n, is_legacy in enumerate([True, is_same])
    )

    def run(imatrix):
        source = open_source("o/r")
        repack(source, tmp_path / "m.h5", "q2", choose_calibration(None, imatrix).open(source))
        return Manifest.read(tmp_path / "m.h5").content_id

    most = 0.7 * file.stat().st_size
    hub.allow = lambda wanted: wanted if hub.bytes_sent < most else None
    with pytest.raises(UserError, match="could not be downloaded"):
        run(first)
    hub.sent.clear()
    hub.allow = lambda wanted: wanted
    assert run(second) == Manifest.read(calibrated(file, "q2", None, second)).content_id
    assert (hub.bytes_sent < most) == is_same and not hub.cached_weights()


def test_room_is_checked_before_a_download_for_calibration(hub, checkpoint, text, monkeypatch):
    hub.push("o/r", checkpoint())
    local, disk = calibrated(checkpoint(), "q2", text), SimpleNamespace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(UserError, match="add --calibrate"):
        resolve("o/r", "q2")
    with pytest.raises(UserError, match="cannot write"):
        source = open_source("o/r")
        repack(source, text / "m.h5", "q2", choose_calibration(text, None).open(source))
    for disk.free, message in (size(local) // 2, "No space left"), (2 * size(local), "make room"):
        with pytest.raises(UserError, match=message):
            calibrated("o/r", "q2", text)
    assert not hub.cached_weights()
    disk.free = 10**9
    ours = Manifest.read(calibrated("o/r", "q2", text))
    assert ours.content_id == Manifest.read(local).content_id


def test_a_plan_has_the_quant_that_calibration_would_give(tmp_path):
    file = str(gguf_files.write_gguf(tmp_path / "m.gguf"))
    imatrix = write_imatrix(tmp_path / "imatrix", open_source(file), False)
    made = Manifest.read(calibrated(file, None, None, imatrix))
    assert outline(file, None, None, None, None, True) == outline(file, "q8_0", None, None)
    assert made.header.quant == "q8_0"
    with pytest.raises(UserError, match="nothing to calibrate"):
        outline(file, "f16", None, None, None, True)


def test_q2_does_not_ask_for_a_calibration_that_would_be_refused(tmp_path):
    source, _ = q.write_pair(tmp_path, *q.quantize(q.awq()))
    with pytest.raises(UserError, match="give --quant q3 or more"):
        calibrated(source, "q2")


def test_a_calibrated_copy_does_not_replace_the_first_releases_plain_one(checkpoint, text):
    files = source_files(checkpoint())
    state = [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    key = hashlib.sha256(repr((state, None, None, 1)).encode()).hexdigest()[:12]
    plain = cache_folder("models") / f"{checkpoint().name}-q5-{key}.h5"
    shutil.copy(calibrated(checkpoint(), "f16"), plain)
    assert not replaced_content_ids(calibrated(checkpoint(), "q5", text)) and plain.exists()
    plain.unlink()


def test_the_cache_follows_the_calibration_text(checkpoint, text, tmp_path):
    (copy := tmp_path / "copy").write_text(text.read_text())
    first = calibrated(checkpoint(), "q3", text)
    assert calibrated(checkpoint(), "q3", copy) == first != calibrated(checkpoint(), "q3")
    copy.write_text(prose(2, 1100))
    assert calibrated(checkpoint(), "q3", copy) != first


def test_what_cannot_be_calibrated_is_refused(checkpoint, model_file, text, tmp_path):
    (short := tmp_path / "short").write_text("short")
    quantized = gguf_files.write_gguf(tmp_path / "m.gguf", kind=gguf.GGMLQuantizationType.Q8_0)
    for arguments, message in [
        ((checkpoint(), "q2"), "add --calibrate"),
        ((checkpoint(), "q2", text, text), "not both"),
        ((checkpoint(), "q2", short), "has 5 tokens"),
        ((checkpoint(), "q2", tmp_path / "absent"), "does not exist"),
        ((checkpoint(), "q2", None, text), "not a valid importance matrix"),
        ((checkpoint(), "q2", None, quantized), "not one that llama-imatrix wrote"),
        ((checkpoint(), "f16", text), "nothing to calibrate"),
        ((quantized, "q4", text), "nothing to calibrate"),
        ((model_file(), None, text), "repacked already"),
    ]:
        with pytest.raises(UserError, match=message):
            calibrated(*arguments)


def test_many_first_tokens_are_run_alone_special_ones_included(checkpoint, quantizer, text):
    source, alone = open_source(str(checkpoint("mixtral"))), []
    gather = LoadedSublayer.gather

    def spy(sublayer, windows, previous=()):
        alone.append([each[0] for each in windows if len(each) == 1])
        return gather(sublayer, windows, previous)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoadedSublayer, "gather", spy)
        next(choose_calibration(text, None).open(source).jobs(quantizer, source.spec.tensors()))
    table = tiny.weights(tiny.CONFIGS["mixtral"])["model.embed_tokens.weight"]
    tokens = {int(np.abs(table - row).sum(1).argmin()) for row in alone[0]}
    assert tokens == set(
        tiny.byte_tokenizer().encode("".join(tiny.SPECIALS) + text.read_text()).ids
    )
