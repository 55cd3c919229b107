"""Chooses the device that each rank computes on."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from spmd.distributed.messages import all_gather
from spmd.distributed.world import World, describe
from spmd.errors import UserError
from spmd.io.cache_folder import DiskCache, cache_folder
from spmd.kernels import opencl
from spmd.kernels.backend import Backend
from spmd.kernels.cpu.backend import CpuBackend
from spmd.kernels.opencl.devices import DeviceInfo
from spmd.kernels.opencl.shapes import Shapes
from spmd.kernels.runtime.caching import locked, writing_cache
from spmd.topology.cluster import Gpu, Speeds
from spmd.topology.opencl_survey import install_advice, survey, visibility
from spmd.topology.probe import Probe, ProbeWeights

if TYPE_CHECKING:
    from spmd.kernels.opencl.backend import OpenClBackend

log = logging.getLogger(__name__)
USABLE, USABLE_OF_FREE = 0.9, 0.95  # of a device's memory
PROBE_WEIGHTS = ProbeWeights("q4_0", 1 << 27)


class DeviceAssignment(NamedTuple):
    """A rank's backend and device, with a remark that tells the user why it was chosen."""

    backend: Backend
    info: DeviceInfo | None = None
    gpu: Gpu | None = None
    remark: str = ""
    memory: float = 0.0  # of the device, for all the ranks that share it


def assign_device(
    world: World, requested: str, cpu: CpuBackend, times_kernels: bool
) -> DeviceAssignment:
    """All ranks call this together. `requested` is auto, cpu, opencl or opencl:N."""
    # A host's ranks take its devices round-robin, unless Slurm has given each its own.
    view = repr(visibility() if requested in ("auto", "opencl") else None)
    local_index = all_gather(world.neighbours, view, str)[: world.neighbours.rank].count(view)
    assignment = DeviceAssignment(cpu)
    with world.together():
        if requested == "auto":
            assignment = _faster_device(world.host, local_index, cpu, times_kernels)
        elif requested != "cpu":
            named = _named_device(requested, local_index)
            assignment = _on_device(open_device(named, cpu, times_kernels), named)
    own = repr(assignment.info and (assignment.info.place, visibility()))
    seen = all_gather(world.neighbours, (own, assignment.memory), tuple[str, float])
    if not (info := assignment.info):
        return assignment
    sharers = [memory for device, memory in seen if device == own]
    return assignment._replace(gpu=Gpu(info.name, min(sharers) / len(sharers), info.is_unified))


def open_device(info: DeviceInfo, cpu: CpuBackend, times_kernels: bool = False) -> "OpenClBackend":
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # its database would be shared between hosts
    from spmd.kernels.opencl.backend import OpenClBackend  # it loads the drivers
    from spmd.kernels.opencl.device import Device

    device = Device(info, cache_folder("kernels"), cpu.threads)
    code = b"".join(each.read_bytes() for each in sorted(Path(opencl.__file__).parent.glob("cl/*")))
    memo = DiskCache("kernels", (info.identity, xxhash.xxh3_64_hexdigest(code)), Shapes)
    if not (shapes := memo.read()):
        with writing_cache(memo.path.parent), locked(memo.path):
            if not (shapes := memo.read()):
                log.info("Tuning kernels for %s; later starts will reuse that.", info.name)
                memo.write(shapes := OpenClBackend(device, cpu.compiler).fastest_shapes())
    return OpenClBackend(device, cpu.compiler, shapes, times_kernels)


def _on_device(backend: "OpenClBackend", info: DeviceInfo, remark: str = "") -> DeviceAssignment:
    memory = min(USABLE * info.memory, USABLE_OF_FREE * backend.device.free_memory())
    return DeviceAssignment(backend, info, remark=remark, memory=memory)


def _named_device(requested: str, local_index: int) -> DeviceInfo:
    if not (devices := survey(afresh=False) or survey(afresh=True)):
        raise UserError(f"there is no OpenCL device; {install_advice()}")
    if requested == "opencl":
        usable = [each for each in devices if each.is_gpu] or devices
        return usable[local_index % len(usable)]
    if (number := int(requested.removeprefix("opencl:"))) >= len(devices):
        names = ", ".join(f"opencl:{n} ({each.name})" for n, each in enumerate(devices))
        raise UserError(f"there is no --device {requested}; this host has {names}")
    return devices[number]


def _faster_device(
    host: str, local_index: int, cpu: CpuBackend, times_kernels: bool
) -> DeviceAssignment:
    try:
        gpus = [each for each in survey(afresh=False) if each.is_gpu]
        if local_index >= len(gpus):
            return DeviceAssignment(cpu)
        info = gpus[local_index]
        key = host, info.place, info.identity, cpu.kernels, cpu.threads
        memo = DiskCache("speeds", key, list[Speeds])
        gpu = None
        if not (speeds := memo.read()):
            gpu = open_device(info, cpu)
            speeds = [Probe(each, cpu.threads, PROBE_WEIGHTS).alone() for each in (gpu, cpu)]
            memo.write(speeds)
        ratio = _seconds_per_weight(speeds[1]) / _seconds_per_weight(speeds[0])
        measured = f"{info.name} measured {ratio:.2f} times the CPU's speed"
        if ratio <= 1:
            return DeviceAssignment(cpu, remark=f"uses the CPU, since {measured}")
        backend = replace(gpu or open_device(info, cpu), times_kernels=times_kernels)
        return _on_device(backend, info, f"uses its GPU, since {measured}")
    except Exception as error:  # whatever a driver does, the CPU still works
        return DeviceAssignment(cpu, remark=f"uses the CPU, since {describe(error)}")


def _seconds_per_weight(speeds: Speeds) -> float:
    """Returns the time of a 4-bit weight in one decoded token and half a token of prefill."""
    decode, prefill = 0.56 / speeds.read_bytes_per_s, 2 / speeds.int8_ops_per_s
    return decode + prefill / 2
