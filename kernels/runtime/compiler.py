"""Loading kernels from a cache of object files, which is filled on first use."""

import hashlib
import importlib.util
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from spmd.kernels.runtime.abi import Kernel
from spmd.kernels.runtime.caching import (
    CacheError,
    announce_compiling,
    locked,
    raise_cache_error,
    read_entry,
    writing_cache,
)
from spmd.kernels.runtime.isa import PORTABLE, InstructionSet

KERNELS = Path(__file__).parents[1]
_linked: dict[str, Any] = {}  # code stays loaded for as long as it is kept here


class Compiler:
    def __init__(self, isa: InstructionSet, cache_folder: Path) -> None:
        self.isa = isa
        self._folder = cache_folder

    def load(self, kernels: Iterable[Kernel]) -> dict[Kernel, int]:
        """Returns the address of each kernel's machine code, and compiles those not yet cached."""
        paths = {kernel: self.object_file(kernel) for kernel in dict.fromkeys(kernels)}
        unlinked = {kernel: path for kernel, path in paths.items() if path.stem not in _linked}
        if not all(map(_link, unlinked.values())):
            self.compile(unlinked)
            if not all(map(_link, unlinked.values())):
                raise CacheError(f"{self._folder} loses what is written to it; set SPMD_CACHE")
        return {kernel: _linked[path.stem][path.stem] for kernel, path in paths.items()}

    def object_file(self, kernel: Kernel) -> Path:
        module, name = kernel.function.split(":")
        key = repr((kernel, self.isa, llvmlite.__version__, _sources(module)))
        return self._folder / f"{name}_{hashlib.sha256(key.encode()).hexdigest()[:24]}.o"

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Fills the cache. Of the ranks that start together, one compiles while the others wait."""
        paths = {kernel: self.object_file(kernel) for kernel in kernels}
        with writing_cache(self._folder), locked(self._folder / self.isa.name):
            if missing := {kernel: path for kernel, path in paths.items() if not read_entry(path)}:
                announce_compiling(self.isa.name)
                self._run_codegen(missing)

    def _run_codegen(self, outputs: dict[Kernel, Path]) -> None:
        settings = {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "spmd.kernels.runtime.codegen"],
            stdin=subprocess.PIPE,  # held open: the compiler exits when this process does
            stderr=subprocess.PIPE,
            env=os.environ | settings,
        ) as process:
            assert process.stdin and process.stderr
            pickle.dump((self.isa, outputs), process.stdin)
            process.stdin.flush()
            errors = process.stderr.read().decode()
            if status := process.wait():
                raise_cache_error(status, errors)
                raise RuntimeError(f"the kernels did not compile:\n{errors}")


@cache
def _sources(module: str) -> str:
    """A digest of all the code that a kernel of this module could be built from."""
    found = importlib.util.find_spec(module)
    assert found and found.origin
    folders = [Path(found.origin).parent, KERNELS]
    folders += (KERNELS / package / sub for package in ("runtime", "cpu") for sub in ("", "native"))
    files = sorted({file for folder in folders for file in folder.glob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _linker() -> Any:
    """JITLink keeps an object in one piece. MCJIT may put its constants out of its code's reach."""
    return llvm.create_lljit_compiler(PORTABLE.target_machine(), use_jit_link=True)


def _link(path: Path) -> bool:
    """Links an object file into `_linked`. Returns False if it is missing or damaged."""
    # Its name is a digest, so a file of that name in another cache is the same code.
    if path.stem not in _linked and (code := read_entry(path)):
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        _linked[path.stem] = library.export_symbol(path.stem).link(_linker(), path.stem)
    return path.stem in _linked
