"""Integer weights times activations quantised to int8.

Each output is one chain of multiply-adds over the tiles of its row, in column order, so its
bits depend neither on the number of rows in the step nor on how the work is divided.
"""

from typing import NamedTuple

from spmd.kernels.cpu.abi import QUANTIZED_BYTES, MatmulArgs
from spmd.kernels.cpu.native.gemv import MAX_ROWS, gemv
from spmd.kernels.cpu.native.integer_tile import accumulate, unpack, unpacked_vectors
from spmd.kernels.cpu.native.matmul_tasks import TaskRange, stored_strip, supers_at, tasks_at
from spmd.kernels.cpu.native.tiles import prefetch_tile
from spmd.kernels.formats import LANES, FormatConstants
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, LongPtr
from spmd.kernels.runtime.native.language import IntsPtr, inline
from spmd.kernels.runtime.native.memory import as_int_vectors, as_longs, float_registers, prefetch
from spmd.kernels.runtime.native.target import ISA
from spmd.kernels.runtime.native.vector import load, splat, store

# Strips that share each load of an activation. With one, those loads are what limits Zen 5.
WIDTH = 2 if ISA.vectors >= 32 else 1
MAX_HEIGHT = 6 if WIDTH > 1 else ISA.vectors // 2  # rows that share each load of a weight
MAX_UNPACKED = 320  # vectors unpacked at a time; they stay in L1 and their activations in L2


class Chunk(NamedTuple):
    """Some tiles of WIDTH strips, unpacked into scratch memory as [depth, strip]."""

    tiles: IntsPtr
    depth: int
    upcoming: LongPtr  # for each, where the same tile of the next strips is among the weights
    resume: bool


@inline
def microkernel(
    height: int,
    args: MatmulArgs,
    chunk: Chunk,
    x: BytePtr,
    out: FloatPtr,
    next_out: int,
    prefetches: bool,
    format: FormatConstants,
) -> None:
    """Multiplies a chunk by `height` rows, whose totals stay in registers."""
    x_step, out_step = args.panels * args.run_tiles * QUANTIZED_BYTES, args.strips * LANES
    totals = float_registers()
    for n in range(WIDTH * height):
        at = out + n % height * out_step + n // height * next_out
        totals[n] = load(at) if chunk.resume else splat(0.0)
        prefetch(at + height * out_step)
    for k in range(chunk.depth):
        if prefetches:  # here, so that memory is read while the arithmetic runs
            for n in range(WIDTH):
                prefetch_tile(args.weights + chunk.upcoming[k * WIDTH + n], format)
        for row in range(height):
            prefetch(x + (height + row) * x_step + k * QUANTIZED_BYTES)
        tiles = chunk.tiles + k * WIDTH * unpacked_vectors(format)
        accumulate(totals, (height, WIDTH), tiles, x + k * QUANTIZED_BYTES, x_step, True, format)
    for n in range(WIDTH * height):
        store(out + n % height * out_step + n // height * next_out, totals[n])


@inline
def unpack_strip(
    args: MatmulArgs,
    strip: int,
    ahead: int,
    start: int,
    chunk: Chunk,
    place: int,
    format: FormatConstants,
) -> None:
    """Unpacks one strip of a chunk, from tile `start` on. Its successor is `ahead` further on."""
    run_bytes, (panel, within) = args.run_tiles * format.tile_bytes, divmod(start, args.run_tiles)
    for k in range(chunk.depth):
        offset = panel * args.panel_step + strip * run_bytes + within * format.tile_bytes
        supers, at = supers_at(args, strip, start + k, format), k * WIDTH + place
        chunk.upcoming[at] = offset + ahead * run_bytes
        if format.has_supers:
            prefetch(supers + ahead * args.supers_strip_step)
        into = chunk.tiles + at * unpacked_vectors(format)
        unpack(args.weights + offset, supers, into, True, format)
        within += 1
        if within == args.run_tiles:
            panel, within = panel + 1, 0


@inline
def gemm(
    args: MatmulArgs, tasks: TaskRange, x: BytePtr, scratch: BytePtr, format: FormatConstants
) -> None:
    """The matmul of a prefill step. It unpacks each tile once, for all rows.

    WIDTH strips go to the task of the first. A last strip with no partner stands in for it too.
    """
    blocks = args.panels * args.run_tiles
    fitting = MAX_UNPACKED // (WIDTH * unpacked_vectors(format))
    max_depth = fitting // 4 * 4
    tiles = as_int_vectors(scratch)
    for n in range((blocks + max_depth - 1) // max_depth):
        chunk = Chunk(
            tiles, min(max_depth, blocks - n * max_depth), as_longs(tiles + MAX_UNPACKED), n > 0
        )
        for first in range((tasks.first + WIDTH - 1) // WIDTH * WIDTH, tasks.last, WIDTH):
            for place in range(WIDTH):
                strip = min(first + place, args.strips - 1)
                stored = stored_strip(args, tasks, strip)
                ahead = stored_strip(args, tasks, strip + WIDTH) - stored
                unpack_strip(args, stored, ahead, n * max_depth, chunk, place, format)
            row, next_out = 0, LANES if first + 1 < args.strips else 0
            for halvings in range(4):
                height = MAX_HEIGHT if halvings == 0 else 8 >> halvings
                while (halvings == 0 or height < MAX_HEIGHT) and row + height <= tasks.rows:
                    block = x + (row * blocks + n * max_depth) * QUANTIZED_BYTES
                    out = tasks.out + (row * args.strips + first) * LANES
                    microkernel(height, args, chunk, block, out, next_out, row == 0, format)
                    row += height


@inline
def matmul(
    args: MatmulArgs, first: int, last: int, scratch: BytePtr, format: FormatConstants
) -> None:
    while first < last:
        tasks = tasks_at(args, first, last)
        x = args.x + tasks.first_row * args.panels * args.run_tiles * QUANTIZED_BYTES
        if tasks.rows <= MAX_ROWS:
            gemv(args, tasks, x, format)
        else:
            gemm(args, tasks, x, scratch, format)
        first += tasks.last - tasks.first
