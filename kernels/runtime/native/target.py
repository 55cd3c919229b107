"""The instruction set being compiled for. The compiler sets it before it imports a kernel."""

from spmd.kernels.runtime.isa import PORTABLE, InstructionSet

ISA: InstructionSet = PORTABLE
