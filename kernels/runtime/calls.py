"""The table of native calls that a step walks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels import ops
from spmd.kernels.backend import Timeline
from spmd.kernels.communicator import Channel
from spmd.kernels.formats import Floats
from spmd.kernels.runtime.abi import Call, Kernel, LongPtr, pointer, record

ALL_ROWS = 1 << 40  # as a grain: the call has one task if it has any rows


class Planned(NamedTuple):
    """A call whose kernel is not loaded yet. See `abi.Call`."""

    op: ops.Op
    kernel: Kernel
    args: NDArray[np.int64]
    rows: LongPtr
    grain: int
    units: int
    overlaps: bool = False
    poll: "Planned | None" = None  # if it starts a transfer: the call that keeps that moving


def transfer_calls(
    op: ops.Collective, rows: LongPtr, channel: Channel, memory: Callable[[ops.Buffer], Floats]
) -> list[Planned]:
    kernel, *phases = channel.bind(op, rows, memory)
    start, poll, finish = (Planned(op, kernel, record(args), rows, ALL_ROWS, 1) for args in phases)
    return [start._replace(poll=poll), finish]


def call_table(calls: Sequence[Planned], addresses: dict[Kernel, int]) -> NDArray[np.int64]:
    rows = [
        Call(addresses[c.kernel], pointer(c.args), c.rows, c.grain, c.units, c.overlaps)
        for c in calls
    ]
    return np.array(rows, np.int64)


def empty_timeline(calls: Sequence[Planned]) -> Timeline:
    is_sync = np.array([isinstance(call.op, ops.Collective) for call in calls], bool)
    return Timeline([call.op for call in calls], is_sync, np.zeros(len(calls) + 1, np.int64))
