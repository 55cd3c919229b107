"""Each failure ends the whole job, with one message and no process left behind."""

import re
import shutil
import signal

import h5py
import pytest

from support import jobs, tiny


def refusal(*flags, ranks=3):
    return jobs.refusal(jobs.python("-m", "spmd.infer", "--plan", "tensor", *flags, ranks=ranks))


def test_bad_model_files(model_file, tmp_path):
    (tmp_path / "cut.h5").write_bytes(model_file().read_bytes()[:-100])
    (tmp_path / "text.h5").write_text("hello")
    h5py.File(tmp_path / "other.h5", "w").close()
    tiny.write_checkpoint(tmp_path / "gpt", tiny.BASE | {"model_type": "gpt2"})
    causes = {
        "missing.h5": "does not exist",
        "cut.h5": "truncated",
        "text.h5": "not an HDF5 file",
        "other.h5": "another program's",
        "gpt": "architecture 'gpt2' is not supported",
    }
    for name, cause in causes.items():
        message = refusal("--model", tmp_path / name, "--prompt", "hi")
        assert name in message and cause in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--prompt", "x" * 600), "the prompt has 619 tokens, and this model's maximum context"),
        (("--prompt", "x" * 100_000), "the prompt has more than 512 tokens"),
        (("--prompt-file", "/dev/null"), "the prompt is empty"),
        (("--prompt", "\udcff"), "not UTF-8"),
        (("--prompt-file", "nowhere.txt"), "nowhere.txt does not exist"),
        (("--context", 9999), "the model's limit of 512"),
        (("--quant", "q4_0"), "is already f16"),
        (("--temperature", "-1"), "--temperature"),
        (("--temperature", "nan"), "--temperature"),
        (("--tempo", "1"), "--tempo"),
        (("--template-arg", "x"), "KEY=VALUE"),
        (("--exact", "--wire", "q8"), "--exact rounds nothing"),
        (("--shares", "1,1,1"), "there are 2 ranks"),
        (("--shares", "1,nan"), "not a list of numbers"),
        (("--trace", __file__), "exists and is not a trace"),
    ],
)
def test_bad_flags(model_file, flags, cause):
    assert cause in refusal("--model", model_file(), *flags, ranks=2)


@pytest.mark.parametrize("rank", [0, 2])
def test_an_exception_in_one_ranks_step(model_file, rank):
    script = f"""
import os, runpy
from spmd.kernels.cpu.executable import CpuExecutable
if os.environ["PMIX_RANK"] == "{rank}":
    CpuExecutable.run = lambda self, batch: 1 / 0
runpy.run_module("spmd.infer", run_name="__main__")
"""
    message = jobs.refusal(
        jobs.python(
            "-c", script, "--model", model_file(), "--prompt", "hi", "--plan", "tensor", ranks=3
        )
    )
    assert f"rank {rank} on" in message and "ZeroDivisionError" in message


@pytest.mark.alone
@pytest.mark.parametrize("ranks", [None, 3])
@pytest.mark.parametrize("moment", ["Compiling", "> ", "token    5"])
def test_ctrl_c(model_file, spmd_cache, tmp_path, ranks, moment):
    flags = ("--model", model_file(), "--stats", "--ignore-eos", "--plan", "tensor")
    cache = tmp_path if moment == "Compiling" else spmd_cache
    with jobs.started(
        jobs.python("-m", "spmd.infer", *flags, ranks=ranks), SPMD_CACHE=str(cache)
    ) as job:
        if "token" in moment:
            print("hi", file=job.stdin, flush=True)
        seen = ""
        while moment not in seen:
            more = job.stderr.read(1)
            assert more, seen
            seen += more
        job.send_signal(signal.SIGINT)
        rest = job.stderr.read()
        assert job.wait(timeout=10) != 0
    assert re.findall("spmd: .*", rest) in (["spmd: interrupted"], ["spmd: chat ended"])
    assert "Traceback" not in rest


def test_repack_replaces_only_model_files(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    message = jobs.refusal(jobs.python("-m", "spmd.repack", folder, folder / "model.safetensors"))
    assert "exists and is not a .h5 file" in message
