"""The native calls that ops are lowered to, and the call table that is made of them."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels import ops
from spmd.kernels.backend import Timeline
from spmd.kernels.communicator import Channel
from spmd.kernels.formats import Floats
from spmd.kernels.runtime.abi import Call, Kernel, LongPtr, pointer, record

ALL_ROWS = 1 << 40  # as a grain, it gives a call one task if the step has any rows


class PlannedCall(NamedTuple):
    """A call whose kernel is not loaded yet. See `abi.Call`."""

    op: ops.Op
    kernel: Kernel
    args: NDArray[np.int64]
    rows: LongPtr
    grain: int
    units: int
    overlaps: bool = False
    fuses: bool = False
    poll: "PlannedCall | None" = (
        None  # for a call that starts a transfer, the call that advances it
    )


def transfer_calls(
    op: ops.Collective, rows: LongPtr, channel: Channel, memory: Callable[[ops.Buffer], Floats]
) -> list[PlannedCall]:
    """Returns the calls that start a collective and wait for it."""
    kernel, *phases = channel.bind(op, rows, memory)
    start, poll, finish = (
        PlannedCall(op, kernel, record(args), rows, ALL_ROWS, 1) for args in phases
    )
    return [start._replace(poll=poll), finish]


def call_table(calls: Sequence[PlannedCall], addresses: dict[Kernel, int]) -> NDArray[np.int64]:
    """A call of ALL_ROWS gets a barrier on each side, which keeps it on the calling thread."""
    rows = []
    for call, after in zip_longest(calls, calls[1:]):
        joins = after is not None and ALL_ROWS not in (call.grain, after.grain)
        tasks = call.rows, call.grain, call.units
        links = joins and call.overlaps, joins and call.fuses
        rows.append(Call(addresses[call.kernel], pointer(call.args), *tasks, *links))
    return np.array(rows, np.int64)


def empty_timeline(calls: Sequence[PlannedCall]) -> Timeline:
    is_sync = np.array([isinstance(call.op, ops.Collective) for call in calls], bool)
    return Timeline([call.op for call in calls], is_sync, np.zeros(len(calls) + 1, np.int64))
