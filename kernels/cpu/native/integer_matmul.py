"""Integer weights times activations rounded to int8.

Each output is one chain of multiply-adds over the tiles of its row, in column order, so its
bits depend neither on the number of rows in the step nor on how the work is blocked.
"""

from typing import NamedTuple

from spmd.kernels.cpu.abi import ROUNDED_BYTES, MatmulArgs, TileCode
from spmd.kernels.cpu.native.gemv import STREAMS, few_rows
from spmd.kernels.cpu.native.integer_tile import accumulate, unpack, unpacked_vectors
from spmd.kernels.cpu.native.pieces import Piece, piece_at, stored_strip, supers_at
from spmd.kernels.cpu.native.tiles import prefetch_tile
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, LongPtr
from spmd.kernels.runtime.native.language import IntsPtr, inline
from spmd.kernels.runtime.native.memory import as_int_vectors, as_longs, float_registers, prefetch
from spmd.kernels.runtime.native.target import ISA
from spmd.kernels.runtime.native.vector import load, splat, store

TALLEST = min(ISA.vectors // 2, 8)  # rows that share each load of a weight
FEW = min(TALLEST, STREAMS)  # rows that are multiplied as the weights stream by
UNPACKED = 320  # vectors unpacked at a time; they stay in L1 and their activations in L2


class Chunk(NamedTuple):
    """Some of a strip's tiles, unpacked into scratch memory."""

    tiles: IntsPtr
    depth: int
    upcoming: LongPtr  # for each, where the same tile of the next strip is among the weights
    resume: bool


@inline
def row_block(
    height: int,
    args: MatmulArgs,
    chunk: Chunk,
    x: BytePtr,
    out: FloatPtr,
    fetches: bool,
    code: TileCode,
) -> None:
    x_step, out_step = args.panels * args.run_tiles * ROUNDED_BYTES, args.strips * LANES
    totals = float_registers()
    for row in range(height):
        totals[row] = load(out + row * out_step) if chunk.resume else splat(0.0)
        prefetch(out + (height + row) * out_step)
    for k in range(chunk.depth):
        if fetches:  # here, so that memory is read while the arithmetic runs
            prefetch_tile(args.weights + chunk.upcoming[k], code)
        for row in range(height):
            prefetch(x + (height + row) * x_step + k * ROUNDED_BYTES)
        tile = chunk.tiles + k * unpacked_vectors(code)
        accumulate(totals, height, tile, x + k * ROUNDED_BYTES, x_step, True, code)
    for row in range(height):
        store(out + row * out_step, totals[row])


@inline
def unpack_chunk(
    args: MatmulArgs, strip: int, ahead: int, start: int, chunk: Chunk, code: TileCode
) -> None:
    """The next strip to be read is `ahead` further on."""
    run_bytes, (panel, within) = args.run_tiles * code.tile_bytes, divmod(start, args.run_tiles)
    for k in range(chunk.depth):
        offset = panel * args.panel_step + strip * run_bytes + within * code.tile_bytes
        supers = supers_at(args, strip, start + k)
        chunk.upcoming[k] = offset + ahead * run_bytes
        if code.has_supers:
            prefetch(supers + ahead * args.supers_strip_step)
        unpack(args.weights + offset, supers, chunk.tiles + k * unpacked_vectors(code), True, code)
        within += 1
        if within == args.run_tiles:
            panel, within = panel + 1, 0


@inline
def many_rows(args: MatmulArgs, piece: Piece, x: BytePtr, scratch: BytePtr, code: TileCode) -> None:
    """Unpacks each tile once, for all rows."""
    blocks, most = args.panels * args.run_tiles, UNPACKED // unpacked_vectors(code) // 8 * 8
    tiles = as_int_vectors(scratch)
    for n in range((blocks + most - 1) // most):
        chunk = Chunk(tiles, min(most, blocks - n * most), as_longs(tiles + UNPACKED), n > 0)
        for strip in range(piece.first, piece.last):
            stored, after = stored_strip(args, piece, strip), stored_strip(args, piece, strip + 1)
            unpack_chunk(args, stored, after - stored, n * most, chunk, code)
            row = 0
            for halvings in range(4):
                height = TALLEST >> halvings
                while height > 0 and row + height <= piece.rows:
                    block = x + (row * blocks + n * most) * ROUNDED_BYTES
                    out = piece.out + (row * args.strips + strip) * LANES
                    row_block(height, args, chunk, block, out, row == 0, code)
                    row += height


@inline
def matmul(args: MatmulArgs, first: int, last: int, scratch: BytePtr, code: TileCode) -> None:
    while first < last:
        piece = piece_at(args, first, last)
        x = args.x + piece.first_row * args.panels * args.run_tiles * ROUNDED_BYTES
        for height in range(1, FEW + 1):
            if piece.rows == height:
                few_rows(height, args, piece, x, code)
        if piece.rows > FEW:
            many_rows(args, piece, x, scratch, code)
        first += piece.last - piece.first
