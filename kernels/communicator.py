"""The interface through which a backend runs its collectives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from spmd.kernels import ops
from spmd.kernels.formats import Floats
from spmd.kernels.runtime.abi import Kernel, LongPtr


class Transfer(NamedTuple):
    """A collective as calls of one kernel. Only the last of them may wait for another rank."""

    kernel: Kernel
    start: tuple[Any, ...]
    poll: tuple[Any, ...]  # called any number of times
    finish: tuple[Any, ...]


class Channel(Protocol):
    """Carries one transfer at a time."""

    def bind(
        self, op: ops.Collective, rows: LongPtr, memory: Callable[[ops.Buffer], Floats]
    ) -> Transfer: ...

    def prepare(self, counts: Sequence[int]) -> None:
        """Is called before each step, with the step's count of each kind of `ops.Rows`."""


class Communicator(Protocol):
    @property
    def channels(self) -> Sequence[Channel]:
        """One or two. With two, one micro-batch is sent while the other is computed."""

    @property
    def kernels(self) -> Sequence[Kernel]:
        """The kernels that transfers call, so that all can be compiled together."""

    def overlaps(self, rows: int) -> bool:
        """Whether a step of this many rows should use both channels. All ranks must agree."""
