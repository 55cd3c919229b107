"""A matmul's tasks. Each is one strip of 16 weight rows against one group of activation rows.

A dense matmul has one group. An MoE matmul has one for each expert in use, and its experts are
stored interleaved, a few strips of each at a time.
"""

from typing import NamedTuple

from spmd.kernels.cpu.abi import Group, MatmulArgs
from spmd.kernels.formats import LANES, FormatConstants
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import reader

GROUP_BYTES = 8 * len(Group._fields)
read_group = reader(Group)


class TaskRange(NamedTuple):
    """Consecutive tasks of one group, counted from that group's first."""

    first: int
    last: int
    expert: int
    first_row: int
    rows: int
    out: FloatPtr


@inline
def tasks_at(args: MatmulArgs, task: int, last: int) -> TaskRange:
    """Returns the tasks from `task` up to `last`, or to the end of their group if that is first."""
    index, first = divmod(task, args.strips)
    group = read_group(args.groups + index * GROUP_BYTES)
    last = min(args.strips, first + last - task)
    out = args.out + group.first_row * args.strips * LANES
    return TaskRange(first, last, group.expert, group.first_row, group.rows, out)


@inline
def stored_strip(args: MatmulArgs, tasks: TaskRange, strip: int) -> int:
    """Returns the index, among all experts' strips, of one strip of the tasks' expert."""
    interleave = args.interleave_strips
    cycle = 0 if strip < interleave else strip // interleave  # dividing is slow
    return strip + (cycle * (args.experts - 1) + tasks.expert) * interleave


@inline
def run_at(args: MatmulArgs, panel: int, strip: int, tile_bytes: int) -> BytePtr:
    return args.weights + panel * args.panel_step + strip * args.run_tiles * tile_bytes


@inline
def supers_at(args: MatmulArgs, strip: int, tile: int, format: FormatConstants) -> BytePtr:
    column = (tile + args.super_offset) // format.super_tiles
    return args.supers + strip * args.supers_strip_step + column * args.supers_column_step
