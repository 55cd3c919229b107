"""Which OpenCL devices this host has. Run as a program, it prints them."""

import sys
from typing import TYPE_CHECKING, NamedTuple

import msgspec

if TYPE_CHECKING:
    import pyopencl as cl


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

    @property
    def identity(self) -> str:
        return f"{self.name}, driver {self.driver}"


def find_devices() -> list[DeviceInfo]:
    """Cards first, then integrated GPUs, then processors."""
    import pyopencl as cl  # it loads every driver

    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how it says that there is no driver
        return []
    for n, platform in enumerate(platforms):
        found += [_describe((n, m), device) for m, device in enumerate(platform.get_devices())]
    return sorted(found, key=lambda device: (not device.is_gpu, device.is_unified, -device.memory))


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
    )


if __name__ == "__main__":
    # On a line of its own, since drivers print too.
    sys.stdout.buffer.write(b"\ndevices=%b\n" % msgspec.json.encode(find_devices()))
