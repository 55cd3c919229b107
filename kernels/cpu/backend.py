"""This processor, as a `Backend`."""

from dataclasses import dataclass

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Executable, Weights
from spmd.kernels.cpu.compiler import Compiler
from spmd.kernels.cpu.executable import CpuExecutable
from spmd.kernels.link import Link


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
        link: Link | None = None,
        beside: Executable | None = None,
    ) -> Executable:
        assert beside is None or isinstance(beside, CpuExecutable)
        return CpuExecutable(program, weights, capacity, self.compiler, self.threads, link, beside)
