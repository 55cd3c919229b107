"""A device with its shapes, as a `Backend`."""

from dataclasses import dataclass, replace
from functools import partial

import pyopencl as cl

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Executable, Weights
from spmd.kernels.communicator import Communicator
from spmd.kernels.opencl.checks import check_recurrent_kernels
from spmd.kernels.opencl.device import Device
from spmd.kernels.opencl.executable import OpenClExecutable
from spmd.kernels.opencl.shapes import Shapes
from spmd.kernels.opencl.tuning import tune
from spmd.kernels.runtime.compiler import Compiler


@dataclass(frozen=True)
class OpenClBackend:
    device: Device
    compiler: Compiler  # for the host's side of a step
    shapes: Shapes = Shapes()  # noqa: RUF009
    times_kernels: bool = False

    @property
    def name(self) -> str:
        return self.device.info.name

    @property
    def kernels(self) -> str:
        return f"opencl-{self.shapes.dot}"

    @property
    def arithmetic(self) -> str:
        return self.device.info.identity

    def bind(
        self,
        program: ops.Program,
        weights: Weights,
        capacity: Capacity,
        communicator: Communicator | None = None,
        beside: Executable | None = None,
    ) -> Executable:
        assert beside is None or isinstance(beside, OpenClExecutable)
        target = self.compiler, self.device, self.shapes
        alone = partial(
            OpenClExecutable, compiler=self.compiler, device=self.device, shapes=self.shapes
        )
        try:
            check_recurrent_kernels(self.device.info, alone, program)
            return OpenClExecutable(
                program, weights, capacity, *target, communicator, self.times_kernels, beside
            )
        except cl.Error as error:
            raise self.device.failure(" ".join(str(error).split())[:600]) from error

    def fastest_shapes(self) -> Shapes:
        return tune(self.device.info, lambda shapes, *job: replace(self, shapes=shapes).bind(*job))
