"""What is particular to the OpenCL backend. test_ops.py has its arithmetic."""

import shutil
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from spmd.io.cache_folder import DiskCache
from spmd.io.mapping import map_parts
from spmd.io.model_file import Manifest
from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Segment, StateSlots
from spmd.kernels.errors import BackendError
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import Matrix
from spmd.kernels.opencl import commands, devices, tuning
from spmd.kernels.opencl.shapes import Shapes
from spmd.kernels.reference import Reference
from spmd.parallel.builder import build_program
from spmd.parallel.shard import Shard
from support import jobs, tiny
from support.backends import backend_named, first_device
from support.matrices import random_codes

OCLGRIND = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
CAPACITY = Capacity(3, (2,), 1, 32)
STEPS = [[Segment(tiny.TOKENS[:3], 0, [[1]])], [Segment(tiny.TOKENS[3:4], 3, [[1]])]]


def bind(backend, path, capacity=CAPACITY):
    manifest = Manifest.read(path)
    shard = Shard.whole(manifest.header)
    program, weights = build_program(shard), map_parts(manifest, shard.parts())
    return closing(backend.bind(program, weights, capacity))


def logits(backend, path, capacity=CAPACITY, steps=STEPS):
    with bind(backend, path, capacity) as executable:
        return [executable.run(step).copy() for step in steps]


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen3.5"])
def test_opencl_shapes_change_no_bit(model_file, name):
    model = model_file(name, "q4_0")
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


def test_opencl_recurrent_state_respects_the_largest_allocation(model_file, monkeypatch):
    backend, model = backend_named("opencl"), model_file("qwen3.5", "q4_0")
    capacity = Capacity(3, (2,), 1, 32, sequences=2, snapshots=2)
    steps = [
        [STEPS[0][0]._replace(drafts=2, state=StateSlots(slot=1, snapshots=((2, 3),)))],
        [STEPS[1][0]._replace(state=StateSlots(slot=1, accepted=2))],
        [Segment(tiny.TOKENS[2:4], 2, [[1]], state=StateSlots(source=3))],
    ]
    first, second = logits(backend, model)
    # Four of the six heads fit in a buffer.
    monkeypatch.setattr(backend.device, "info", backend.device.info._replace(largest_buffer=70_000))
    np.testing.assert_array_equal(logits(backend, model, capacity, steps), [first, second, second])
    with pytest.raises(BackendError, match=r"recurrent state needs.*lower --batch"):
        logits(backend, model, capacity._replace(sequences=99))


def test_a_matmul_reads_what_an_op_has_changed_in_place():
    """The norm leaves a quantised copy of its result, which the op makes stale."""
    x, normed, gate, out = (ops.Buffer(name, 64) for name in "xngo")
    rng, backend, batch = np.random.default_rng(0), backend_named("opencl"), STEPS[0]
    weights = {
        name: rng.uniform(-2, 0, size).astype("f4") for name, size in (("w", 64), ("c", 256))
    }
    weights["m"] = Matrix.pack(FORMATS["q4_0"], random_codes(FORMATS["q4_0"], 64, 64))
    for op in (
        ops.SigmoidGate(normed, gate),
        ops.GatedNorm(normed, gate, "w", 64, 64, 1e-6),
        ops.CausalConv(normed, "c", 32, 4),
        ops.Decay(normed, "w", "w"),
    ):
        norm = ops.AddNorm(x, None, "w", 1e-6, normed)
        program = ops.Program((norm, op, ops.Matmul(normed, "m", out)), out)
        reference = Reference(program, weights)
        with closing(backend.bind(program, weights, CAPACITY)) as executable:
            for buffer in (x, gate):
                reference.buffers[buffer] = values = rng.standard_normal((3, 64), np.float32)
                executable.write(buffer, values)
            np.testing.assert_allclose(executable.run(batch), reference.run(batch), 2e-5, 2e-5)


def test_closing_frees_the_weights_and_caches_without_the_garbage_collector(
    model_file, monkeypatch
):
    backend, buffers = backend_named("opencl"), []
    allocate = backend.device.allocate

    def watched(size, what, *flag):
        buffers.append((what, buffer := allocate(size, what, *flag)))
        return buffer

    monkeypatch.setattr(backend.device, "allocate", watched)
    with bind(backend, model_file("mixtral")) as executable:
        executable.run(STEPS[0])
    buffers.append(("held only by this list", object()))
    counts = [sys.getrefcount(buffer) for _, buffer in buffers]
    held = [what for (what, _), count in zip(buffers, counts, strict=True) if count > counts[-1]]
    assert held == ["a step's page tables"]


def test_an_opencl_step_has_no_python_call_for_each_kernel(model_file):
    with bind(backend_named("opencl"), model_file("mixtral")) as executable:
        executable.run(STEPS[0])
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
        executable.run(STEPS[1])
        sys.setprofile(None)
        assert not [each for each in calls if "pyopencl" in each]
        functions = [call.args[0] for call in executable._commands.calls]
        assert functions.count(commands._function("clFinish")) == 1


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
    ("name", "files", "wrong"),
    [
        ("qwen3.5", "delta_rule", {"L2_EPSILON": "1e3f"}),
        ("qwen3-moe", "gemv", {"ZERO": 3}),
        jobs.thorough("qwen3-moe", "gemm", {"ZERO": 3}),
        jobs.thorough("qwen3-moe", "embed", {"ZERO": 3}),
        jobs.thorough("qwen3-moe", "attention", {"WIDTH": 16}),
    ],
)
def test_an_opencl_driver_that_runs_one_of_a_models_kernels_wrong_is_refused(
    model_file, monkeypatch, name, files, wrong
):
    backend = replace(backend_named("opencl"))  # which has checked nothing yet
    kernel = backend.device.kernel

    def miscompiled(own_files, name, constants):
        return kernel(own_files, name, constants | wrong if files in own_files else constants)

    monkeypatch.setattr(backend.device, "kernel", miscompiled)
    with pytest.raises(BackendError, match="computes wrong results"):
        bind(backend, model_file(name, "q4_0"))


def test_opencl_matmuls_of_one_input_share_a_launch(monkeypatch):
    """Six matrices in two formats, of which the four that fit a launch come first."""
    names, x = ["q4_0"] * 5 + ["q6_k"], ops.Buffer("x", 64)
    outs = [ops.Buffer(str(n), 80 + 16 * n) for n in range(6)]
    weights = {
        out.name: Matrix.pack(FORMATS[name], random_codes(FORMATS[name], out.width, 64))
        for name, out in zip(names, outs, strict=True)
    }
    program = ops.Program(tuple(ops.Matmul(x, out.name, out) for out in outs), outs[0])
    backend, reference, names = backend_named("opencl-groups"), Reference(program, weights), []
    kernel = backend.device.kernel
    monkeypatch.setattr(backend.device, "kernel", lambda *a: names.append(a[1]) or kernel(*a))
    with closing(backend.bind(program, weights, Capacity(20, (1,), 1, 32))) as executable:
        for rows in (1, 3, 20):
            reference.buffers[x] = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
            executable.write(x, reference.buffers[x])
            for each in (executable, reference):
                each.run([Segment([0] * rows, 0, [[0]])])
            for out in outs:
                np.testing.assert_allclose(executable.read(out), reference.buffers[out], 2e-5, 2e-5)
    assert names.count("gemv") == 3


def test_opencl_lists_a_card_once_and_skips_old_platforms(monkeypatch):
    real = first_device()

    def platform(name, version, *addresses):
        cards = [real._replace(name=name, address=address) for address in addresses]
        return SimpleNamespace(name=name, version=f"OpenCL {version}", get_devices=lambda: cards)

    platforms = [
        platform("Clover", "1.1 Mesa", None),
        platform("rusticl", "3.0", "0000:03:00.0", "0000:04:00.0"),
        platform("AMD", "2.1", "0000:03:00.0"),
    ]
    monkeypatch.setattr(devices, "_platforms", lambda: platforms)
    monkeypatch.setattr(devices, "_describe", lambda place, card: card._replace(place=place))
    found = [(each.name, each.place) for each in devices.find_devices()]
    assert found == [("AMD", (2, 0)), ("rusticl", (1, 1))]


@pytest.mark.parametrize(
    "chosen",
    [
        "(test_matmul and (f16 or q6_k) and not bf16) or (q4_k and (experts or embed))"
        " or attention or add_norm or copy or top_k or cache_groups"
        " or (accepted_drafts and True) or snapshot or decay or sigmoid_gate or gated_norm",
        jobs.thorough("not long_context"),  # which takes an interpreter minutes
    ],
    ids=["each kernel", "each format and op"],
)
def test_opencl_kernels_have_no_race_or_bad_access_under_oclgrind(tmp_path, chosen):
    if not shutil.which("oclgrind"):
        jobs.lacks("oclgrind")
    (tmp_path / "oclgrind.icd").write_text(str(OCLGRIND))
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in ("ops", "recurrent_ops")]
    chosen = f"opencl-groups and ({chosen})"
    options = "-s", "--tb=line", "--hypothesis-profile", "examples"
    done = jobs.run(
        jobs.python("-m", "pytest", *tests, "-k", chosen, *options),
        check=False,
        OCL_ICD_VENDORS=str(tmp_path),
        OCLGRIND_DATA_RACES="1",
        OCLGRIND_UNIFORM_WRITES="1",
    )
    assert done.stderr[:2000] == ""  # it exits with 0 whatever it finds
    assert done.returncode == 0, done.stdout
