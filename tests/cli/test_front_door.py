"""`spmd COMMAND [MODEL]`."""

import json
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

from support import jobs, tiny

SPMD = Path(jobs.LAUNCH).with_name("spmd")


def spmd(*arguments, **environment):
    return jobs.run([SPMD, *map(str, arguments)], **environment).stdout


def test_help_version_and_completion():
    assert all(name in spmd() for name in ("infer", "launch", "models"))
    assert spmd("--version") == jobs.run(jobs.python("-m", "spmd.infer", "--version")).stdout
    assert "Usage: spmd infer" in spmd("infer", "--help")
    assert "infer" in jobs.refusal([SPMD, "inferr"])
    line = "COMP_WORDS=(spmd infer --temper); COMP_CWORD=2; _spmd; echo ${COMPREPLY[@]}"
    script = spmd("completion", "bash")
    assert jobs.run(["bash"], stdin=f"{script}\n{line}\n").stdout == "--temperature\n"


def test_a_model_may_be_named_anywhere(model_file):
    flags = "--max-tokens", 6, "--seed", 1, "--device", "cpu"
    usual = jobs.python("-m", "spmd.infer", "--model", model_file(), "--prompt", "Hi", *flags)
    expected = jobs.run(usual).stdout
    assert spmd("infer", "-p", "Hi", model_file(), *flags) == expected
    assert spmd("infer", "-m", model_file(), "-p", "Hi", *flags) == expected
    assert "two" in jobs.refusal([SPMD, "infer", model_file(), "two"])


@pytest.mark.parametrize(
    "line",
    [
        "-np 2 --dry-run infer --seed 1 -p '-n :'",
        "infer -np 2 --seed 1 -p '-n :' --dry-run",
        "--seed 1 -np 2 -p '-n :' infer --dry-run",
    ],
)
def test_flags_work_on_either_side_of_a_launched_command(line):
    words = shlex.split(spmd("launch", *shlex.split(line)))
    assert words[-5:] == ["-m", "spmd.infer", "--seed", "1", "--prompt=-n :"]
    assert words[words.index("-np") + 1] == "2"


def test_memory_needs_a_unit():
    plan = SPMD, "plan", jobs.HERE.parent / "shapes" / "qwen3-8b", "--ranks", "4", "--memory", "8"
    assert "needs a unit, as in 8G" in jobs.refusal(plan)


def test_models_are_listed_and_removed(tmp_path):
    caches = {"SPMD_CACHE": str(tmp_path / "cache"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    assert json.loads(spmd("models", "list", "--json", **caches)) == {"models": []}
    (folder := tmp_path / "cache" / "models").mkdir(parents=True)
    (folder / f"damaged-q4-{'a' * 12}-{'b' * 12}-v2.2.h5").write_bytes(b"12345")
    for repo in "one", "two":
        (snapshot := tmp_path / "hub" / f"models--owner--{repo}" / "snapshots" / ("c" * 40)).mkdir(
            parents=True
        )
        (snapshot / "config.json").write_text("{}")
    repack = folder / f"one-{'d' * 12}.h5"
    spmd("repack", tiny.write_checkpoint(tmp_path / "source"), repack, "--quant", "f16")
    with h5py.File(repack, "r+") as file:
        file.attrs["source"], file.attrs["revision"] = np.bytes_("owner/one"), np.bytes_("c" * 40)

    def listed():
        return [
            each["name"]
            for each in json.loads(spmd("models", "list", "--json", **caches))["models"]
        ]

    assert listed() == ["damaged-q4", "owner/one", "one", "owner/two"]
    assert "no model 'owner'" in jobs.refusal([SPMD, "models", "remove", "owner"], **caches)
    spmd("models", "remove", "Owner/One", **caches)
    spmd("models", "remove", "damaged-q4", **caches)
    assert listed() == ["owner/two"]
