"""A cache that is damaged, full or unwritable."""

from pathlib import Path

import pytest

from spmd.errors import UserError
from spmd.io.cache_folder import DiskCache
from spmd.io.model_file import Manifest
from spmd.io.repack import repack
from spmd.io.shard_file import ShardFile
from spmd.io.sources.opening import open_source
from spmd.kernels.opencl.device import Device
from spmd.kernels.runtime.caching import CacheError
from support import backends, jobs

DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:1] + bytes([data[1] ^ 1]) + data[2:],
}
LOAD = """
import pathlib, sys
from spmd.kernels.runtime import isa
from spmd.kernels.runtime import pool
from spmd.kernels.runtime.compiler import Compiler
from spmd.kernels.cpu.lowering.call_list import native
kernels = [pool.LEAD, pool.FOLLOW, native("rowwise:clear")]
Compiler(isa.available()[0], pathlib.Path(sys.argv[1])).load(kernels)
"""
NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}  # the limit would cut it short
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"


def test_damaged_object_files_are_rebuilt(tmp_path):
    jobs.run(jobs.python("-c", LOAD, tmp_path))
    sizes = {path: path.stat().st_size for path in tmp_path.iterdir()}
    for path, damage in zip(sizes, DAMAGES.values(), strict=True):
        path.write_bytes(damage(path.read_bytes()))
    jobs.run(jobs.python("-c", LOAD, tmp_path))
    for path, size in sizes.items():
        assert path.read_bytes().startswith(b"\x7fELF") and path.stat().st_size > 0.9 * size


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_opencl_binary_is_rebuilt(tmp_path, damage):
    def load():
        return Device(backends.first_device(), tmp_path, 2).kernel("rowwise", "clear", {"DOT": 0})

    load()
    (path,) = tmp_path.iterdir()
    path.write_bytes(damaged := DAMAGES[damage](path.read_bytes()))
    assert load().function_name == "clear" and path.read_bytes() != damaged


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_measurement_is_forgotten(damage):
    memo = DiskCache("speeds", damage, int)
    memo.write(1234)  # with a bit flipped, it is still a number
    assert memo.read() == 1234
    memo.path.write_bytes(DAMAGES[damage](memo.path.read_bytes()))
    assert memo.read() is None


def test_a_full_disk_under_the_compiler_is_reported(tmp_path):
    done = jobs.run(jobs.python("-c", FULL + LOAD, tmp_path), check=False, **NO_BYTECODE)
    last = done.stderr.splitlines()[-1]
    assert f"cannot write to the cache in {tmp_path}" in last and "SPMD_CACHE" in last
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ranks", [None, 2])
def test_an_unwritable_cache_ends_a_job_with_one_message(model_file, tmp_path, ranks):
    (tmp_path / "file").touch()  # which stops root too
    command = jobs.python("-m", "spmd.infer", "--model", model_file(), "--prompt", "a", ranks=ranks)
    message = jobs.refusal(command, SPMD_CACHE=str(tmp_path / "file"))
    assert f"{tmp_path}/file/kernels" in message and "set SPMD_CACHE" in message


def test_unwritable_models_and_shards_are_reported(
    checkpoint, model_file, fresh_cache, monkeypatch
):
    manifest = Manifest.read(model_file())
    monkeypatch.setenv("SPMD_CACHE", fresh_cache)
    for kind in ("models", "shards"):
        Path(fresh_cache, kind).touch()
    with pytest.raises(UserError, match=f"{fresh_cache}/models.*set SPMD_CACHE"):
        repack(open_source(str(checkpoint())), Path(fresh_cache, "models", "m.h5"), "f16")
    with pytest.raises(CacheError, match=f"{fresh_cache}/shards.*set SPMD_CACHE"):
        ShardFile(manifest)


@pytest.mark.parametrize("shortfall", [1, 100_000])
def test_a_repack_that_runs_out_of_room_says_so_and_leaves_nothing(
    checkpoint, model_file, tmp_path, shortfall
):
    """Room ends as the file is sealed, or as it is laid out. Both writes are HDF5's."""
    limit = model_file().stat().st_size - shortfall
    script = f"{FULL.replace('500', str(limit))}; from spmd.repack import main; main()"
    command = jobs.python("-c", script, checkpoint(), tmp_path / "out.h5", "--quant", "f16")
    message = jobs.refusal(command, **NO_BYTECODE)
    assert f"cannot write {tmp_path}/out.h5" in message and "with room" in message
    assert not list(tmp_path.iterdir())
