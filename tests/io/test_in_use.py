"""A model file that is damaged, replaced or changed under a job."""

import os
import re
import shutil
import signal
from pathlib import Path

import h5py
import pytest
import xxhash

from spmd.errors import UserError
from spmd.io import verified_reads
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest, ModelFile
from spmd.io.open_file import FileChangedError
from spmd.io.parts import Part
from spmd.io.shard_file import ShardFile, ranges_of
from support import jobs

SHORT = "--prompt", "hi", "--seed", 1, "--max-tokens", 8, "--ignore-eos", "--plan", "tensor"
# Does something to the model as the last rank starts its third step, after that rank's check.
MID_STEP = """
import itertools, os, runpy, shutil, sys
from spmd.kernels.runtime.pool import Pool
path, step, count = os.environ["MODEL"], Pool.step, itertools.count()
def changing(*args):
    if next(count) == 2 and os.environ.get("PMIX_RANK", "1") == "1":
        exec(os.environ["CHANGE"])
    step(*args)
Pool.step = changing
"""
INFER = 'runpy.run_module("spmd.infer", run_name="__main__")'
CUT, OVERWRITE = "os.truncate(path, 100)", "open(path, 'r+b', 0).write(bytes(200_000))"


@pytest.fixture
def path(model_file, tmp_path):
    return Path(shutil.copy(model_file(), tmp_path / "copy.h5"))


def flip(path, name):
    at, before = Manifest.read(path).extents[name].offset + 5, path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def opened(path, *names):
    model = ModelFile.read(path)
    jobs.until(model.file.version.is_settled)
    parts = [Part(each) for each in model.header.tensors if each.name in names]
    verified_reads.verify_once(model, ranges_of(model, parts, False))
    return model


@pytest.mark.parametrize(("ranks", "device"), [(2, "cpu"), (None, "opencl")])
def test_a_flipped_bit_is_refused(path, ranks, device):
    flip(path, "layers.1.down")
    flags = "--model", path, *SHORT, "--device", device
    message = jobs.refusal(jobs.python("-m", "spmd.infer", *flags, ranks=ranks))
    assert f"{path} is damaged in layers.1.down" in message


def test_a_flipped_bit_in_a_draft_is_refused(model_file, path):
    flip(path, "layers.0.up")
    command = jobs.python("-m", "spmd.infer", "--model", model_file(), "--draft", path, *SHORT)
    assert f"{path} is damaged in layers.0.up" in jobs.refusal(command)


def test_bytes_are_checked_once_for_each_version_and_only_if_wanted(path, monkeypatch):
    read, checksum = [], verified_reads.checksum
    monkeypatch.setattr(verified_reads, "checksum", lambda *a: (read.append(a[1]), checksum(*a))[1])
    for names in (["embedding"], ["embedding"], ["embedding", "final_norm"], ["final_norm"]):
        extents = opened(path, *names).extents
    assert read == [extents["embedding"], extents["final_norm"]]
    flip(path, "final_norm")
    opened(path, "embedding")
    with pytest.raises(UserError, match="damaged in final_norm"):
        opened(path, "final_norm")


@pytest.mark.parametrize(("ranks", "is_same_model"), [(None, False), (2, False), (2, True)])
def test_a_file_renamed_over_the_model_during_a_start_changes_nothing(
    model_file, path, ranks, is_same_model
):
    other = shutil.copy(model_file("qwen3"), path.with_name("other.h5"))
    if is_same_model:  # at other offsets
        with h5py.File(path) as source, h5py.File(other, "w") as copy:
            for name in source:
                source.copy(name, copy)
            copy.attrs.update(source.attrs)
    script = f"""
import os, runpy
from spmd.io.model_file import Manifest
check = Manifest.check_quant  # rank 0 calls it once it has read the header
Manifest.check_quant = lambda *args: (os.rename({str(other)!r}, {str(path)!r}), check(*args))
{INFER}
"""
    flags = "--model", path, *SHORT
    expected = jobs.run(jobs.python("-m", "spmd.infer", *flags, ranks=ranks)).stdout
    assert jobs.run(jobs.python("-c", script, *flags, ranks=ranks)).stdout == expected
    assert not other.exists()


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("change", [CUT, OVERWRITE])
def test_a_change_in_the_middle_of_a_step_ends_the_job(path, ranks, change):
    flags = "--model", path, *SHORT, "--threads", 2, "--device", "cpu", "--draft", "none"
    command = jobs.python("-c", MID_STEP + INFER, *flags, ranks=ranks)
    message = jobs.refusal(command, MODEL=str(path), CHANGE=change)
    assert f"{path} was overwritten or cut while in use" in message


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_script_is_told_of_a_cut(path, ranks):
    script = """
import spmd
from spmd.errors import UserError
with spmd.LLM(path, plan="tensor", device="cpu", draft="none") as llm:
    for _ in range(2):
        try:
            print(llm.generate("hi", max_tokens=8, ignore_eos=True).text)
        except UserError as error:
            print("caught", error, file=sys.stderr)
"""
    command = jobs.python("-c", MID_STEP + script, ranks=ranks)
    done = jobs.run(command, check=False, MODEL=str(path), CHANGE=CUT)
    assert not done.stdout and done.returncode == (1 if ranks else 0), done.stderr
    assert done.stderr.count("was overwritten or cut") == (1 if ranks else 2)


def test_only_a_change_of_the_bytes_is_refused(path):
    model = opened(path, "final_norm")
    tokenizer, moved = model.read_tokenizer(), path.with_name("moved.h5")
    for change in (lambda: path.chmod(0o600), lambda: path.rename(moved), moved.unlink):
        change()
        assert model.read_tokenizer() == tokenizer


def test_an_overwrite_that_keeps_the_size_and_the_mtime_is_noticed(path):
    model = opened(path, "final_norm")
    flip(path, "final_norm")
    with pytest.raises(FileChangedError):
        model.file.check()


def test_a_shard_may_grow_while_in_use_but_not_change(path, fresh_cache, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE", fresh_cache)
    model = ModelFile.read(path)
    ours, theirs, *_ = (ranges_of(model, [Part(each)], False) for each in model.header.tensors)

    def filled(ranges):
        shard, data = ShardFile(model.manifest), verified_reads.VerifiedReader(model).read(ranges)
        shard.add(ranges, data, xxhash.xxh3_64_intdigest(data))
        return shard.open(ranges)

    shard = filled(ours)
    filled(theirs)
    shard.file.check()
    jobs.until(shard.file.version.is_settled)
    os.pwrite(writer := os.open(shard.path, os.O_WRONLY), b"damage", ours[0, 0])
    os.close(writer)
    with pytest.raises(FileChangedError):
        shard.file.check()


def test_another_bus_error_still_kills(path):
    script = f"""
import mmap, os, pathlib, tempfile
from spmd.io import mapping, model_file, parts
model = model_file.ModelFile.read(pathlib.Path({str(path)!r}))
held = mapping.map_parts(model, map(parts.Part, model.header.tensors))
file = tempfile.TemporaryFile()
file.truncate(4096)
memory = mmap.mmap(file.fileno(), 4096)
file.truncate(0)
memory[0]
"""
    assert jobs.run(jobs.python("-c", script), check=False).returncode == -signal.SIGBUS


def test_loaded_weights_are_not_left_marked_as_random(path):
    manifest = Manifest.read(path)
    held = map_parts(manifest, map(Part, manifest.header.tensors))
    smaps = Path("/proc/self/smaps").read_text()
    flags = re.findall(rf"{re.escape(str(path))}\n.*?VmFlags:([^\n]*)", smaps, re.DOTALL)
    assert held and flags and not any("rr" in each.split() for each in flags)
