"""An open device: its queue, its buffers, and its programs, which are cached as binaries."""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike, NDArray

from spmd.kernels import ops
from spmd.kernels.backend import PAGE
from spmd.kernels.errors import BackendError
from spmd.kernels.formats import BLOCK
from spmd.kernels.opencl.devices import DeviceInfo, device_at
from spmd.kernels.runtime.caching import (
    announce_compiling,
    locked,
    raise_cache_error,
    read_entry,
    writing_cache,
)
from spmd.kernels.runtime.pool import allocate

SOURCES = Path(__file__).with_name("cl")
SPAN = 16  # see common.cl
FLOATS = {name: f"{getattr(ops, name)}f" for name in ("GELU_LINEAR", "GELU_CUBIC", "SWIGLU_ALPHA")}
CONSTANTS = {"BLOCK": BLOCK, "PAGE": PAGE, "SPAN": SPAN} | FLOATS


class Device:
    def __init__(self, info: DeviceInfo, cache_folder: Path, threads: int) -> None:
        """`threads` is for a device that is the host's processor."""
        # PoCL would compile each kernel again for its first launch, in this process.
        os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
        for name in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"):  # its old and new name
            os.environ.setdefault(name, str(threads))
        self.info, self._folder = info, cache_folder
        self._device = device_at(info.place)
        self.context = cl.Context([self._device])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(self.context, properties=profiling)
        self._program = cache(self._load)

    def allocate(self, size: int, what: str, flag: str = "--context") -> cl.Buffer:
        """`flag` is what the size grows with."""
        if size > self.info.largest_buffer:
            raise BackendError(
                f"{what} needs a buffer of {size >> 20} MiB, and {self.info.name} allows "
                f"{self.info.largest_buffer >> 20}; lower {flag}, or give --device cpu"
            )
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1))
        if not self.info.is_unified:  # or a card would find out only in some step that it is full
            cl.enqueue_fill_buffer(self.queue, buffer, np.uint8(0), 0, 1).wait()
        return buffer

    def free_memory(self) -> int:
        """Returns the bytes that no program is using, or all of them if the driver does not say."""
        with suppress(cl.Error, OSError):
            if "cl_amd_device_attribute_query" in self.info.extensions:
                return int(np.max(self._device.global_free_memory_amd)) << 10  # given in KiB
            if "cl_nv_device_attribute_query" in self.info.extensions and self.info.address:
                return _free_on_nvidia(self.info.address)
        return self.info.memory

    def host_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Returns zeros to copy to and from. A card's are pinned, which saves it a copy."""
        array = allocate(shape, dtype)
        if not self.info.is_unified:
            with suppress(cl.Error):  # pinned memory is scarce, and other memory only slower
                pinned = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, array.nbytes)
                access: Any = cl.map_flags.READ | cl.map_flags.WRITE
                array, _ = cl.enqueue_map_buffer(self.queue, pinned, access, 0, shape, array.dtype)
                array[:] = 0
        return array

    def kernel(self, files: str, name: str, constants: Mapping[str, object]) -> cl.Kernel:
        """Returns a new kernel object, with arguments of its own, from the named `.cl` files."""
        every = {**CONSTANTS, "HAS_FMA": int(self.info.has_fma), **constants}
        options = ["-w", *(f"-D{key}={value}" for key, value in every.items())]
        options += ["-cl-fp32-correctly-rounded-divide-sqrt"] * self.info.divides_exactly
        # Khronos's dot product is declared only to OpenCL C 3.0.
        options += ["-cl-std=CL3.0" if every.get("DOT") == "DOT_KHRONOS" else "-cl-std=CL1.2"]
        return cl.Kernel(self._program(files, tuple(options)), name)

    def fit_group(self, kernel: cl.Kernel, group: tuple[int, int]) -> tuple[int, int]:
        """Returns `group`, cut down to the largest work-group that the kernel may have."""
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        size_x = min(group[0], limit, self._device.max_work_item_sizes[0])
        return size_x, min(group[1], limit // size_x, self._device.max_work_item_sizes[1])

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self.failure(" ".join(str(error).split())[:600]) from error

    def failure(self, reason: str) -> BackendError:
        fix = "close other programs that use it, or lower --context"
        fix = fix if re.search("ALLOCATION|OUT_OF", reason) else "try a newer driver"
        return BackendError(f"{self.info.name} failed ({reason}); {fix}, or give --device cpu")

    def _load(self, files: str, options: tuple[str, ...]) -> cl.Program:
        source = "".join((SOURCES / f"{name}.cl").read_text() for name in f"common {files}".split())
        key = hashlib.sha256(repr((source, options, self.info.identity)).encode()).hexdigest()
        path = self._folder / f"{files.split()[-1]}_{key[:24]}.clbin"
        if not (binary := read_entry(path)):
            with writing_cache(self._folder), locked(path):
                if not read_entry(path):
                    self._build(source, options, path)
            if not (binary := read_entry(path)):
                raise self.failure(f"it left no usable binary in {path}")
        program = cl.Program(self.context, [self._device], [binary])
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build(options)
        return program

    def _build(self, source: str, options: tuple[str, ...], path: Path) -> None:
        announce_compiling(self.info.name)
        command = [sys.executable, "-P", "-m", "spmd.kernels.opencl.build", str(path)]
        done = subprocess.run(
            [*command, *map(str, self.info.place), *options],
            input=source,
            capture_output=True,
            text=True,
            env=os.environ | {"PYOPENCL_NO_CACHE": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if done.returncode:
            raise_cache_error(done.returncode, done.stderr)
            raise self.failure(f"a kernel did not compile: {done.stderr.strip()[-300:]}")


def _free_on_nvidia(address: str) -> int:
    """Its OpenCL driver does not tell, but the library behind `nvidia-smi` does."""
    nvml, card = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    total_free_used = (ctypes.c_uint64 * 3)()
    if (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByPciBusId_v2(address.encode(), ctypes.byref(card))
        or nvml.nvmlDeviceGetMemoryInfo(card, total_free_used)
    ):
        raise OSError(f"NVML does not know the card at {address}")
    return int(total_free_used[1])
