"""This host's OpenCL devices, found without loading their drivers into a rank."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import msgspec

from spmd.errors import UserError
from spmd.io.cache_folder import DiskCache
from spmd.kernels.opencl.devices import DeviceInfo

TIMEOUT_SECONDS = 60
SETTINGS = ("OCL_", "POCL_DEVICES", "RUSTICL_", "ZE_", "GPU_DEVICE_", "SLURM_STEP_GPUS")
JETSON = Path("/etc/nv_tegra_release")


def visibility() -> list[tuple[str, str]]:
    """Returns the variables that decide which devices a process sees."""
    own = os.environ.items()
    return sorted((k, v) for k, v in own if k.startswith(SETTINGS) or "VISIBLE_DEVICES" in k)


def survey(afresh: bool) -> list[DeviceInfo]:
    """Returns the devices, from the cache or from a subprocess.

    A driver takes time and memory to load, and may crash.
    """
    package = importlib.util.find_spec("pyopencl")
    assert package and package.origin
    folders = Path("/etc/OpenCL/vendors"), Path(package.origin).with_name(".libs")
    drivers = sorted((icd, icd.lstat().st_ctime) for each in folders for icd in each.glob("*.icd"))
    boot = Path("/proc/sys/kernel/random/boot_id")
    state = socket.gethostname(), os.access(boot, os.R_OK) and boot.read_text(), os.getgroups()
    memo = DiskCache("devices", (state, drivers, visibility()), list[DeviceInfo])
    if afresh or (found := memo.read()) is None:
        try:
            found = _query_drivers()
        except UserError:
            memo.write([])  # a driver that hangs holds up only one start
            raise
        memo.write(found)
    return found


def install_advice() -> str:
    if JETSON.exists():
        return "NVIDIA has no OpenCL driver for Jetson; build PoCL with its CUDA driver (untested)"
    return (
        "install the GPU's OpenCL driver (on Debian: nvidia-opencl-icd, intel-opencl-icd, "
        "rocm-opencl-icd or mesa-opencl-icd), or pocl-opencl-icd to try it on the CPU"
    )


def _query_drivers() -> list[DeviceInfo]:
    command = [sys.executable, "-P", "-m", "spmd.kernels.opencl.devices"]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError as error:
        how = "hung" if isinstance(error, subprocess.TimeoutExpired) else "failed"
        raise UserError(f"an OpenCL driver {how}; `clinfo` may say why") from None
    line = next(line for line in done.stdout.splitlines() if line.startswith(b"devices="))
    return msgspec.json.decode(line.removeprefix(b"devices="), type=list[DeviceInfo])
