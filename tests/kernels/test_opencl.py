"""What is particular to the OpenCL backend. test_ops.py has its arithmetic."""

import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from spmd.io.cache_folder import DiskCache
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.kernels.backend import Capacity, Segment
from spmd.kernels.errors import BackendError
from spmd.kernels.opencl import tuning
from spmd.kernels.opencl.shapes import Shapes
from spmd.parallel.builder import build_program
from spmd.parallel.shard import Shard
from support import jobs, tiny
from support.backends import backend_named

OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
STEPS = [[Segment(tiny.TOKENS[:3], 0, [[1]])], [Segment(tiny.TOKENS[3:4], 3, [[1]])]]


def bind(backend, path, capacity=Capacity(3, (2,), 1, 32)):  # noqa: B008
    manifest = Manifest.read(path)
    shard = Shard.whole(manifest.header)
    program, weights = build_program(shard), map_parts(manifest, shard.parts())
    return closing(backend.bind(program, weights, capacity))


def logits(backend, path, *capacity):
    with bind(backend, path, *capacity) as executable:
        return [executable.run(step).copy() for step in STEPS]


def test_opencl_shapes_change_no_bit(model_file):
    model = model_file("qwen3-moe", "q4_0")
    tuned, other = (logits(backend_named(name), model) for name in ("opencl", "opencl-groups"))
    np.testing.assert_array_equal(tuned, other)


def test_opencl_buffers_respect_the_largest_allocation(model_file, monkeypatch):
    backend, model, capacity = (
        backend_named("opencl"),
        model_file("mixtral"),
        Capacity(3, (9,), 1, 32),
    )
    whole, info = logits(backend, model, capacity), backend.device.info
    monkeypatch.setattr(backend.device, "info", info._replace(largest_buffer=40_000))
    np.testing.assert_array_equal(logits(backend, model, capacity), whole)
    with pytest.raises(BackendError, match=r"KV cache needs.*lower --context"):
        logits(backend, model, Capacity(3, (99,), 1, 32))


def test_an_opencl_step_has_no_python_call_for_each_kernel(model_file):
    with bind(backend_named("opencl"), model_file("mixtral")) as executable:
        executable.run(STEPS[0])
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
        executable.run(STEPS[1])
        sys.setprofile(None)
        assert not [each for each in calls if "pyopencl" in each]
        waits = [c for c in executable._commands.calls if c.kernel.function.endswith("finish")]
        assert len(waits) == 1


@pytest.mark.parametrize("stale", [{"few_lanes": 4}, ["float", 4, 64, 8, 4, 4, 64, [16, 4], 1]])
def test_cached_shapes_with_other_fields_are_tuned_again(stale):
    DiskCache("speeds", "stale shapes", object).write(stale)
    assert DiskCache("speeds", "stale shapes", Shapes).read() is None


def test_opencl_tuning_refuses_a_driver_that_computes_wrong():
    backend = backend_named("opencl")

    def bind_badly(shapes, program, weights, capacity):
        swapped = weights | {"gate": weights["up"], "up": weights["gate"]}
        return replace(backend, shapes=backend.shapes).bind(program, swapped, capacity)

    with pytest.raises(BackendError, match="computes wrong results"):
        tuning.tune(backend.device.info, bind_badly)


@pytest.mark.parametrize(
    "chosen",
    [
        "(test_matmul and (f16 or q6_k) and not bf16) or (q4_k and (experts or embed))"
        " or attention or add_norm or copy or top_k or cache_groups",
        jobs.thorough("test_matmul"),
        jobs.thorough("test_gated_matmul"),
        jobs.thorough("not (test_matmul or test_gated_matmul or None-False or 8-False)"),
    ],
    ids=["each kernel", "each format", "each format, gated", "the other ops"],
)
def test_opencl_kernels_have_no_race_or_bad_access_under_oclgrind(tmp_path, chosen):
    if not shutil.which("oclgrind"):
        jobs.lacks("oclgrind")
    (tmp_path / "oclgrind.icd").write_text(str(OCLGRIND))
    tests, chosen = Path(__file__).with_name("test_ops.py"), f"opencl-groups and ({chosen})"
    options = "-s", "--tb=line", "--hypothesis-profile", "examples"
    done = jobs.run(
        jobs.python("-m", "pytest", tests, "-k", chosen, *options),
        check=False,
        OCL_ICD_VENDORS=str(tmp_path),
        OCLGRIND_DATA_RACES="1",
        OCLGRIND_UNIFORM_WRITES="1",
    )
    assert done.stderr[:2000] == ""  # it exits with 0 whatever it finds
    assert done.returncode == 0, done.stdout
