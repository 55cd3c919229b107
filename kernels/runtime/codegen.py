"""The compiler process: turns kernels into object files with numba and LLVM.

It runs apart from the ranks, so that they pay for neither numba's start-up nor its memory.
"""

import ctypes
import gc
import importlib
import inspect
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JitEngine

from spmd.kernels.runtime.abi import Kernel
from spmd.kernels.runtime.caching import exit_on_cache_error, write_entry
from spmd.kernels.runtime.isa import InstructionSet
from spmd.kernels.runtime.native import target
from spmd.kernels.runtime.native.language import OPTIONS
from spmd.kernels.runtime.native.memory import align_stack, reader


def translate(kernel: Kernel) -> Any:
    """The kernel as a C function of (args, first, last, scratch), not yet optimised."""
    module, name = kernel.function.split(":")
    function = getattr(importlib.import_module(module), name)
    args_parameter, *_ = inspect.signature(function.py_func).parameters.values()
    read_args, constants = reader(args_parameter.annotation), kernel.constants

    def entry(args: Any, first: int, last: int, scratch: Any) -> None:
        align_stack()
        function(read_args(args), first, last, scratch, *constants)

    address = numba.types.CPointer(numba.uint8)
    return numba.cfunc(numba.void(address, numba.int64, numba.int64, address), **OPTIONS)(entry)


def optimise(translated: Any, symbol: str, machine: Any) -> Any:
    module = llvm.parse_assembly(translated.inspect_llvm())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == translated.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    if any(function.name.startswith(("Py", "numba_")) for function in module.functions):
        raise TypeError(f"{symbol} can raise an exception, which nothing would catch")
    return module


def build(isa: InstructionSet, outputs: dict[Kernel, Path]) -> None:
    target.ISA = isa
    _skip_numbas_machine_code()
    gc.disable()  # this process is brief
    # Register arrays need loops of constant length unrolled whole; other loops are left alone.
    for option in ("threshold=20000", "runtime=false", "allow-partial=false"):
        llvm.set_option("", f"-unroll-{option}")
    machine = isa.target_machine()
    for kernel, path in outputs.items():
        write_entry(path, machine.emit_object(optimise(translate(kernel), path.stem, machine)))


def _skip_numbas_machine_code() -> None:
    """Stops numba from making machine code, which is slow and fails for another processor."""
    nowhere = ctypes.c_void_p()  # numba writes to a function's global
    JitEngine.finalize_object = lambda _: None
    JitEngine.get_function_address = lambda *_: ctypes.addressof(nowhere)
    JitEngine.get_global_value_address = JitEngine.get_function_address


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with exit_on_cache_error():
        build(*request)
