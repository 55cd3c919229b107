"""The compiler process: turns OpenCL C on standard input into a device's binary.

It runs apart from the ranks, so that a compiler's memory and its crashes stay out of them.
"""

import sys
from pathlib import Path

import pyopencl as cl

from spmd.kernels.opencl.devices import device_at
from spmd.kernels.runtime.caching import exit_on_cache_error, write_entry


def build(path: str, platform: str, number: str, *options: str) -> None:
    context = cl.Context([device_at((int(platform), int(number)))])
    program = cl.Program(context, sys.stdin.read())
    try:
        write_entry(Path(path), program.build(options).binaries[0])
    except cl.Error as error:
        sys.exit(next((line for line in str(error).splitlines() if "error" in line), str(error)))


if __name__ == "__main__":
    with exit_on_cache_error():
        build(*sys.argv[1:])
