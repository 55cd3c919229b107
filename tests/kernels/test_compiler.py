import platform
import re
import shutil
import subprocess

import pytest

from spmd.kernels.cpu.lowering.call_list import native
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from support import jobs


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
@pytest.mark.parametrize(
    ("target", "expected", "forbidden"),
    [
        (isa.AVX512_VNNI, "vpdpbusd", "vpmaddubsw"),
        (isa.AVX_VNNI, "{vex} vpdpbusd", "zmm"),
        (isa.AVX2, "vpmaddubsw", "zmm"),
        (isa.PORTABLE, "pmaddwd", "ymm"),
        (isa.NEON_I8MM, "smmla", "smlal"),
        (isa.NEON_DOT, "sdot", "smmla"),
        (isa.NEON, "smlal", "sdot"),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_each_instruction_set_gets_its_own_dot_product(spmd_cache, target, expected, forbidden):
    if not (objdump := shutil.which(f"{target.machine}-linux-gnu-objdump")):
        jobs.lacks(f"binutils for {target.machine}")
    compiler = Compiler(target, spmd_cache / "kernels")
    kernel = native("integer_matmul:matmul", FORMATS["q4_0"].constants)
    compiler.compile([kernel])
    listing = subprocess.check_output([objdump, "-d", compiler.object_file(kernel)], text=True)
    assert expected in listing
    assert forbidden not in listing
    # With spills wherever the stack happens to be, some processes multiply at half the speed.
    assert re.search(r"and +\$0xf+c0,%rsp|and\ssp, x\d+, #0xf+c0", listing)


def test_kernels_link_with_gigabytes_mapped_between_them(spmd_cache):
    """Code finds its constants by 32-bit offsets, so the two must be placed together."""
    script = f"""
import mmap, pathlib
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.kernels.cpu.lowering.call_list import native
from spmd.kernels.format_registry import FORMATS
compiler = Compiler(isa.available()[0], pathlib.Path({str(spmd_cache / "kernels")!r}))
kernels = [native("integer_matmul:matmul", FORMATS[name].constants) for name in ("q4_0", "q8_0")]
compiler.compile(kernels)
compiler.load(kernels[:1])
pages = [mmap.mmap(-1, 4096) for _ in range(9000)]
far = mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, 0)
pairs = [mmap.mmap(-1, 8192) for _ in range(9000)]
del pages[::2]  # holes for constants, but too small for code
compiler.load(kernels)
"""
    jobs.run(jobs.python("-c", script))
