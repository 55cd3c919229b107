"""A device with its shapes, as a `Backend`."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

from spmd.kernels import ops
from spmd.kernels.backend import Capacity, Executable, Weights
from spmd.kernels.communicator import Communicator
from spmd.kernels.opencl.checks import Checker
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
    checks_kernels: bool = True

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
        with self.device.reporting_errors(), ExitStack() as on_failure:
            executable = OpenClExecutable(
                program, weights, capacity, *target, communicator, self.times_kernels, beside
            )
            on_failure.callback(executable.close)
            if self.checks_kernels:
                self._checker.check(program, weights, executable.formats)
            on_failure.pop_all()
        return executable

    def fastest_shapes(self) -> Shapes:
        unchecked = replace(self, checks_kernels=False)
        return tune(
            self.device.info, lambda shapes, *job: replace(unchecked, shapes=shapes).bind(*job)
        )

    @cached_property
    def _checker(self) -> Checker:
        bind = partial(
            OpenClExecutable, compiler=self.compiler, device=self.device, shapes=self.shapes
        )
        return Checker(self.device.info, bind)
