"""`--device`: choosing, sharing and planning for OpenCL devices."""

import json
import re

import pytest

from support import jobs
from support.backends import first_device

SHORT = ("--prompt", "hi", "--max-tokens", 6, "--seed", 1)
# The first device stands in for two GPUs, and their speed is given.
WITH_GPUS = """
import runpy, sys
from spmd.topology import devices
from spmd.topology import probe
from spmd.topology.cluster import Speeds
speed, memory = float(sys.argv.pop(1)), int(sys.argv.pop(1))
real, open_device = devices.survey(False)[0], devices.open_device
devices.survey = lambda afresh: [
    real._replace(is_gpu=True, is_unified=False, memory=memory, place=(n, 9), name=f"GPU {n}")
    for n in range(2)
]
def opened(info, *rest):
    print(f"[opened {info.name}]", file=sys.stderr)
    backend = open_device(real, *rest)
    backend.device.label = info.name
    type(backend).name = property(lambda self: self.device.label)
    return backend
devices.open_device = opened
probe.Probe.alone = lambda self: Speeds(*[1e9 if self.backend.name == "cpu" else speed * 1e9] * 3)
runpy.run_module("spmd.infer", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def device():
    return first_device()


@pytest.mark.parametrize(
    ("speed", "memory", "chosen", "said"),
    [
        (3, 10**9, ["GPU 0", "GPU 1", "cpu"], "uses its GPU, since GPU 1 measured 3.00 times"),
        (0.5, 10**9, ["cpu"] * 3, "uses the CPU, since GPU 0 measured 0.50 times"),
        (3, 10**5, ["cpu"] * 3, "uses the CPU, since the model does not fit GPU 0"),
    ],
)
def test_auto_takes_the_opencl_gpus_that_pay(model_file, fresh_cache, speed, memory, chosen, said):
    flags = ("--model", model_file(), "--json", "--plan", "tensor", *SHORT)
    command = jobs.python("-c", WITH_GPUS, speed, memory, *flags, ranks=3)
    done = jobs.run(command, SPMD_CACHE=fresh_cache)
    assert [rank["device"] for rank in json.loads(done.stdout)["ranks"]] == chosen
    assert said in done.stderr
    assert [done.stderr.count(f"[opened GPU {n}]") for n in range(2)] == [1, 1]


def test_auto_goes_back_to_the_cpu_if_an_opencl_allocation_fails(model_file, fresh_cache):
    full = """
import pyopencl as cl
from spmd.kernels.opencl.device import Device
allocate = Device.allocate
def scarce(self, size, what, *flag):
    if "KV cache" in what and self.label == "GPU 1":
        cl.Buffer(self.context, cl.mem_flags.READ_WRITE, 1 << 60)
    return allocate(self, size, what, *flag)
Device.allocate = scarce
"""
    flags = ("--model", model_file(), "--json", "--plan", "tensor", *SHORT)
    command = jobs.python("-c", full + WITH_GPUS, 3, 10**9, *flags, ranks=2)
    done = jobs.run(command, SPMD_CACHE=fresh_cache)
    assert [rank["device"] for rank in json.loads(done.stdout)["ranks"]] == ["cpu"] * 2
    assert re.search("uses the CPU, since rank 1 .* failed .*BUFFER_SIZE", done.stderr)


def test_with_no_opencl_driver(model_file, tmp_path):
    command = jobs.python("-m", "spmd.infer", "--model", model_file(), "--json", *SHORT)
    done = jobs.run(command, OCL_ICD_VENDORS=str(tmp_path))
    assert json.loads(done.stdout)["ranks"][0]["device"] == "cpu"
    message = jobs.refusal([*command, "--device", "OpenCL"], OCL_ICD_VENDORS=str(tmp_path))
    assert "no OpenCL device; install" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--device", "cuda"), "is not auto, cpu, opencl"),
        (("--device", "opencl:77"), "this host has opencl:0"),
        (("--device", "cpu,opencl", "--exact", "--plan", "tensor"), "cannot give the same bits"),
    ],
)
def test_opencl_refusals(model_file, flags, cause):
    command = jobs.python("-m", "spmd.infer", "--model", model_file(), *SHORT, *flags, ranks=2)
    assert cause in jobs.refusal(command)


def test_a_planned_job_mixes_cpu_and_opencl_and_traces_each_kernel(model_file, device, tmp_path):
    flags = ("--device", "opencl,cpu", "--trace", tmp_path / "trace.json", "--draft", model_file())
    (planned,) = jobs.infer(model_file(), *SHORT, "--plan", "auto", *flags[:2], ranks=2)
    (split,) = jobs.infer(model_file(), *SHORT, *flags, ranks=2)
    assert [rank["device"] for rank in split["ranks"]] == [device.name, "cpu"]
    assert planned["token_ids"] == split["token_ids"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    own = [each for each in events if each["pid"] == 0 and each["name"] == "Matmul"]
    assert own and all(each["dur"] >= 0 for each in own) and sum(each["dur"] for each in own) > 0
