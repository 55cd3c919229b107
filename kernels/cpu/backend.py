"""The CPU as a `Backend`."""

from dataclasses import dataclass

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Executable, Weights
from spmd.kernels.communicator import Communicator
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.kernels.runtime.compiler import Compiler


@dataclass(frozen=True)
class CpuBackend:
    compiler: Compiler
    threads: int = 1
    name = "cpu"

    @property
    def kernels(self) -> str:
        return self.compiler.isa.name

    @property
    def arithmetic(self) -> str:
        return f"a CPU {'with' if self.compiler.isa.has_fma_and_f16 else 'without'} FMA"

    def bind(
        self,
        program: ops.Program,
        weights: Weights,
        capacity: Capacity,
        communicator: Communicator | None = None,
        beside: Executable | None = None,
    ) -> Executable:
        assert beside is None or isinstance(beside, CpuExecutable)
        return CpuExecutable(
            program, weights, capacity, self.compiler, self.threads, communicator, beside
        )
