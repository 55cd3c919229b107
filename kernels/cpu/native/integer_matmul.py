"""Integer weights times activations quantised to int8.

Each output is one chain of multiply-adds over the tiles of its row, in column order, so its
bits depend neither on the number of rows in the step nor on how the work is divided.
"""

from typing import NamedTuple

from spmd.kernels.cpu.abi import QUANTIZED_BYTES, MatmulArgs
from spmd.kernels.cpu.native.gemv import STREAMS, gemv
from spmd.kernels.cpu.native.integer_tile import accumulate, unpack, unpacked_vectors
from spmd.kernels.cpu.native.matmul_tasks import TaskRange, stored_strip, supers_at, tasks_at
from spmd.kernels.cpu.native.tiles import prefetch_tile
from spmd.kernels.formats import LANES, FormatConstants
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, LongPtr
from spmd.kernels.runtime.native.language import IntsPtr, inline
from spmd.kernels.runtime.native.memory import as_int_vectors, as_longs, float_registers, prefetch
from spmd.kernels.runtime.native.target import ISA
from spmd.kernels.runtime.native.vector import load, splat, store

MAX_HEIGHT = min(ISA.vectors // 2, 8)  # rows that share each load of a weight
MAX_GEMV_ROWS = min(MAX_HEIGHT, STREAMS)  # rows that are multiplied as the weights stream by
MAX_UNPACKED = 320  # vectors unpacked at a time; they stay in L1 and their activations in L2


class Chunk(NamedTuple):
    """Some of a strip's tiles, unpacked into scratch memory."""

    tiles: IntsPtr
    depth: int
    upcoming: LongPtr  # for each, where the same tile of the next strip is among the weights
    resume: bool


@inline
def microkernel(
    height: int,
    args: MatmulArgs,
    chunk: Chunk,
    x: BytePtr,
    out: FloatPtr,
    prefetches: bool,
    format: FormatConstants,
) -> None:
    """Multiplies a chunk by `height` rows, whose totals stay in registers."""
    x_step, out_step = args.panels * args.run_tiles * QUANTIZED_BYTES, args.strips * LANES
    totals = float_registers()
    for row in range(height):
        totals[row] = load(out + row * out_step) if chunk.resume else splat(0.0)
        prefetch(out + (height + row) * out_step)
    for k in range(chunk.depth):
        if prefetches:  # here, so that memory is read while the arithmetic runs
            prefetch_tile(args.weights + chunk.upcoming[k], format)
        for row in range(height):
            prefetch(x + (height + row) * x_step + k * QUANTIZED_BYTES)
        tile = chunk.tiles + k * unpacked_vectors(format)
        accumulate(totals, height, tile, x + k * QUANTIZED_BYTES, x_step, True, format)
    for row in range(height):
        store(out + row * out_step, totals[row])


@inline
def unpack_chunk(
    args: MatmulArgs, strip: int, ahead: int, start: int, chunk: Chunk, format: FormatConstants
) -> None:
    """Unpacks a chunk of a strip, from tile `start` on. The next strip is `ahead` further on."""
    run_bytes, (panel, within) = args.run_tiles * format.tile_bytes, divmod(start, args.run_tiles)
    for k in range(chunk.depth):
        offset = panel * args.panel_step + strip * run_bytes + within * format.tile_bytes
        supers = supers_at(args, strip, start + k, format)
        chunk.upcoming[k] = offset + ahead * run_bytes
        if format.has_supers:
            prefetch(supers + ahead * args.supers_strip_step)
        unpack(
            args.weights + offset, supers, chunk.tiles + k * unpacked_vectors(format), True, format
        )
        within += 1
        if within == args.run_tiles:
            panel, within = panel + 1, 0


@inline
def gemm(
    args: MatmulArgs, tasks: TaskRange, x: BytePtr, scratch: BytePtr, format: FormatConstants
) -> None:
    """The matmul of a prefill step. It unpacks each tile once, for all rows."""
    blocks = args.panels * args.run_tiles
    fitting = MAX_UNPACKED // unpacked_vectors(format)
    max_depth = fitting // 8 * 8
    tiles = as_int_vectors(scratch)
    for n in range((blocks + max_depth - 1) // max_depth):
        chunk = Chunk(
            tiles, min(max_depth, blocks - n * max_depth), as_longs(tiles + MAX_UNPACKED), n > 0
        )
        for strip in range(tasks.first, tasks.last):
            stored, after = stored_strip(args, tasks, strip), stored_strip(args, tasks, strip + 1)
            unpack_chunk(args, stored, after - stored, n * max_depth, chunk, format)
            row = 0
            for halvings in range(4):
                height = MAX_HEIGHT >> halvings
                while height > 0 and row + height <= tasks.rows:
                    block = x + (row * blocks + n * max_depth) * QUANTIZED_BYTES
                    out = tasks.out + (row * args.strips + strip) * LANES
                    microkernel(height, args, chunk, block, out, row == 0, format)
                    row += height


@inline
def matmul(
    args: MatmulArgs, first: int, last: int, scratch: BytePtr, format: FormatConstants
) -> None:
    while first < last:
        tasks = tasks_at(args, first, last)
        x = args.x + tasks.first_row * args.panels * args.run_tiles * QUANTIZED_BYTES
        for height in range(1, MAX_GEMV_ROWS + 1):
            if tasks.rows == height:
                gemv(height, args, tasks, x, format)
        if tasks.rows > MAX_GEMV_ROWS:
            gemm(args, tasks, x, scratch, format)
        first += tasks.last - tasks.first
