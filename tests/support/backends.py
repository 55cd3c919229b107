"""The backends that tests run on. OpenCL's device is a GPU if there is one, and else PoCL."""

from dataclasses import replace
from functools import cache

from spmd.io.cache_folder import cache_folder
from spmd.kernels.cpu.backend import CpuBackend
from spmd.kernels.opencl.backend import OpenClBackend
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.shapes import ON_GPU
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.topology.devices import open_device
from spmd.topology.opencl_survey import install_advice, survey
from support import jobs
from support.instruction_sets import INSTRUCTION_SETS

NAMES = [*(each.name for each in INSTRUCTION_SETS), "opencl", "opencl-groups"]


def first_device():
    if not (devices := survey(afresh=False)):
        jobs.lacks(f"an OpenCL device; {install_advice()}")
    return devices[0]


@cache
def backend_named(name):
    own = next((each for each in INSTRUCTION_SETS if each.name == name), isa.available()[0])
    cpu = CpuBackend(Compiler(own, cache_folder("kernels")))
    if name == "opencl":
        return open_device(first_device(), replace(cpu, threads=2))
    if name == "opencl-groups":  # a GPU's work-groups and integer dots, on any device
        device = Device(first_device(), cache_folder("kernels"), threads=2)
        shapes = ON_GPU._replace(dot="plain", min_gemm_strips=0)
        return OpenClBackend(device, cpu.compiler, shapes, checks_kernels=False)
    return cpu
