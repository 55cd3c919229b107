"""A matmul's tasks. Each is one strip of 16 weight rows against one group of activation rows.

A dense matmul has one group. A mixture has one for each expert in use, and stores its experts
interleaved, a few strips of each in turn.
"""

from typing import NamedTuple

from spmd.kernels.cpu.abi import Group, MatmulArgs
from spmd.kernels.formats import LANES, SUPER_TILES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import reader

GROUP_BYTES = 8 * len(Group._fields)
read_group = reader(Group)


class Piece(NamedTuple):
    """Consecutive tasks of one group, counted from that group's first."""

    first: int
    last: int
    expert: int
    first_row: int
    rows: int
    out: FloatPtr


@inline
def piece_at(args: MatmulArgs, task: int, last: int) -> Piece:
    index, first = divmod(task, args.strips)
    group = read_group(args.groups + index * GROUP_BYTES)
    last = min(args.strips, first + last - task)
    out = args.out + group.first_row * args.strips * LANES
    return Piece(first, last, group.expert, group.first_row, group.rows, out)


@inline
def stored_strip(args: MatmulArgs, piece: Piece, strip: int) -> int:
    """Where one of its expert's strips is among those of all experts."""
    turn = 0 if strip < args.turn_strips else strip // args.turn_strips  # dividing is slow
    return strip + (turn * (args.experts - 1) + piece.expert) * args.turn_strips


@inline
def run_at(args: MatmulArgs, panel: int, strip: int, tile_bytes: int) -> BytePtr:
    return args.weights + panel * args.panel_step + strip * args.run_tiles * tile_bytes


@inline
def supers_at(args: MatmulArgs, strip: int, tile: int) -> BytePtr:
    column = (tile + args.skew) // SUPER_TILES
    return args.supers + strip * args.supers_strip_step + column * args.supers_column_step
