"""A matmul's tasks. Each is one strip of 16 weight rows against one group of activation rows.

A dense matmul has one group. A mixture has one for each expert in use, and stores its experts
interleaved, a few strips of each in turn.
"""

from typing import NamedTuple

from spmd.kernels.cpu.abi import BytePtr, FloatPtr, Group, MatmulArgs
from spmd.kernels.cpu.native.language import inline
from spmd.kernels.cpu.native.memory import reader
from spmd.kernels.formats import LANES, SUPER_TILES

GROUP_BYTES = 8 * len(Group._fields)
read_group = reader(Group)


class Piece(NamedTuple):
    """Tasks whose strips follow each other in memory."""

    strips: int
    first_strip: int  # as stored
    skipped: int  # stored strips between this piece and the one after it
    first_row: int
    rows: int
    out: FloatPtr


@inline
def piece_at(args: MatmulArgs, task: int, last: int) -> Piece:
    index, strip = divmod(task, args.strips)
    group = read_group(args.groups + index * GROUP_BYTES)
    turn, within = divmod(strip, args.turn_strips)
    strips = min(args.turn_strips - within, last - task)
    ends_turn = within + strips == args.turn_strips
    return Piece(
        strips,
        (turn * args.experts + group.expert) * args.turn_strips + within,
        (args.experts - 1) * args.turn_strips if ends_turn else 0,
        group.first_row,
        group.rows,
        args.out + (group.first_row * args.strips + strip) * LANES,
    )


@inline
def run_at(args: MatmulArgs, panel: int, strip: int, tile_bytes: int) -> BytePtr:
    return args.weights + panel * args.panel_step + strip * args.run_tiles * tile_bytes


@inline
def supers_at(args: MatmulArgs, strip: int, tile: int) -> BytePtr:
    column = (tile + args.skew) // SUPER_TILES
    return args.supers + strip * args.supers_strip_step + column * args.supers_column_step
