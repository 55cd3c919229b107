"""Which OpenCL devices this host has. Run as a program, it prints them."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

if TYPE_CHECKING:
    import pyopencl as cl

# Mesa's rusticl lists only the devices of the drivers that it is asked for.
RUSTICL_DRIVERS = "radeonsi,iris,nouveau,panfrost,freedreno,asahi"
PCI_BUS_INFO = 0x410F  # a query that pyopencl lacks


class DeviceInfo(NamedTuple):
    place: tuple[int, int]  # among the platforms, and in its platform
    name: str
    driver: str
    is_gpu: bool
    is_unified: bool  # whether its memory is the host's
    memory: int
    largest_buffer: int
    has_fma: bool
    divides_exactly: bool
    extensions: frozenset[str]
    address: str | None  # on the PCI bus

    @property
    def identity(self) -> str:
        return f"{self.name}, driver {self.driver}"


def find_devices() -> list[DeviceInfo]:
    """Cards first, then integrated GPUs, then processors."""
    found: list[DeviceInfo] = []
    # A card that two drivers offer goes to its maker's, and not to Mesa's.
    for n, platform in sorted(enumerate(_platforms()), key=lambda each: "rusticl" in each[1].name):
        if platform.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
            continue
        taken = {each.address for each in found if each.address}
        offered = (_describe((n, m), device) for m, device in enumerate(platform.get_devices()))
        found += [each for each in offered if each.address not in taken]
    return sorted(found, key=lambda device: (not device.is_gpu, device.is_unified, -device.memory))


def device_at(place: tuple[int, int]) -> "cl.Device":
    return _platforms()[place[0]].get_devices()[place[1]]


def _platforms() -> "Sequence[cl.Platform]":
    os.environ.setdefault("RUSTICL_ENABLE", RUSTICL_DRIVERS)
    import pyopencl as cl  # it loads every driver

    try:
        return cl.get_platforms()
    except cl.Error:  # how it says that there is no driver
        return []


def _describe(place: tuple[int, int], device: "cl.Device") -> DeviceInfo:
    import pyopencl as cl

    floats = device.single_fp_config
    return DeviceInfo(
        place=place,
        name=device.name.strip(),
        driver=device.driver_version,
        is_gpu=not device.type & cl.device_type.CPU,
        is_unified=bool(device.host_unified_memory),
        memory=device.global_mem_size,
        largest_buffer=device.max_mem_alloc_size,
        has_fma=bool(floats & cl.device_fp_config.FMA),
        divides_exactly=bool(floats & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        extensions=frozenset(device.extensions.split()),
        address=_pci_address(device),
    )


def _pci_address(device: "cl.Device") -> str | None:
    import pyopencl as cl

    fields = (ctypes.c_uint32 * 4)()
    if "cl_khr_pci_bus_info" in device.extensions:
        query, size = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo, ctypes.c_size_t(16)
        if query(ctypes.c_void_p(device.int_ptr), PCI_BUS_INFO, size, fields, None):
            return None
    elif "cl_amd_device_attribute_query" in device.extensions:
        place = device.topology_amd
        fields[1:] = [place.bus & 0xFF, place.device, place.function]
    else:
        return None
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*fields)


if __name__ == "__main__":
    # On a line of its own, since drivers print too.
    sys.stdout.buffer.write(b"\ndevices=%b\n" % msgspec.json.encode(find_devices()))
