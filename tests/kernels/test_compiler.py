import platform
import shutil
import subprocess

import pytest

from spmd.kernels.cpu import isa
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.lowering import native, tile_code
from spmd.kernels.formats import FORMATS


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs binutils")
@pytest.mark.parametrize(
    ("target", "expected", "forbidden"),
    [
        (isa.AVX512_VNNI, "vpdpbusd", "vpmaddubsw"),
        (isa.AVX2, "vpmaddubsw", "zmm"),
        (isa.PORTABLE, "pmaddwd", "ymm"),
    ],
    ids=["avx512-vnni", "avx2", "portable"],
)
def test_each_instruction_set_gets_its_own_dot_product(spmd_cache, target, expected, forbidden):
    compiler = Compiler(target, spmd_cache / "kernels")
    kernel = native("integer_matmul:matmul", tile_code(FORMATS["q4_0"]))
    compiler.compile([kernel])
    listing = subprocess.check_output(["objdump", "-d", compiler.object_file(kernel)], text=True)
    assert expected in listing
    assert forbidden not in listing
