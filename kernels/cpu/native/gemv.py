"""The integer matmul of a decode step, which is bound by memory.

A processor's own read-ahead starts slowly, and an expert's weights lie in runs too short for it
to get going. So a thread reads several streams at once: panels, or else strips that lie far apart.
"""

from spmd.kernels.cpu.abi import ROUNDED_BYTES, MatmulArgs, TileCode
from spmd.kernels.cpu.native.integer_tile import accumulate, unpack
from spmd.kernels.cpu.native.pieces import Piece, run_at, stored_strip, supers_at
from spmd.kernels.cpu.native.tiles import prefetch_tile
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import (
    float_registers,
    int_registers,
    long_registers,
    prefetch,
    prefetch_to_l2,
)
from spmd.kernels.runtime.native.vector import load, splat, store

STREAMS = 4  # of one row; more rows take their registers
# Bytes between a prefetch and its use, as measured best on Zen 4.
AHEAD, NEAR = 2304, 256  # into L2, and on into L1


@inline
def strip_of_task(args: MatmulArgs, task: int, streams: int) -> int:
    """Tasks go round the streams, so that a thread's next piece goes on with the same ones."""
    length, (step, stream) = args.strips // streams, divmod(task, streams)
    return stream * length + step if args.panels == 1 and step < length else task


@inline
def stream_tiles(
    height: int,
    args: MatmulArgs,
    piece: Piece,
    tasks: range,
    panels: range,
    x: BytePtr,
    code: TileCode,
) -> None:
    """Unpacks them in registers, one of each task's strip in turn."""
    tile, totals, stored = int_registers(), float_registers(), long_registers()
    x_step, out_step = args.panels * args.run_tiles * ROUNDED_BYTES, args.strips * LANES
    streams, count, places = STREAMS // height, tasks.stop - tasks.start, long_registers()
    ahead = AHEAD if args.panels > 1 else AHEAD // 2 if height == 1 else AHEAD * height
    for n in range(streams):
        strip = strip_of_task(args, min(tasks.start + n, tasks.stop - 1), streams)
        stored[n], places[n] = stored_strip(args, piece, strip), strip * LANES
        for row in range(height):
            out = piece.out + places[n] + row * out_step
            totals[n * height + row] = load(out) if panels.start > 0 else splat(0.0)
    for panel in range(panels.start, panels.stop):
        for within in range(args.run_tiles):
            k = panel * args.run_tiles + within
            block = x + k * ROUNDED_BYTES
            for n in range(streams):
                if n > 0 and n >= count:
                    continue
                at = run_at(args, panel, stored[n], code.tile_bytes) + within * code.tile_bytes
                supers = supers_at(args, stored[n], k)
                prefetch_tile(at + ahead, code)
                if height == 1 and code.bits < 8:  # unpacking keeps the loads from running ahead
                    for line in range(0, code.tile_bytes, 64):
                        prefetch(at + NEAR + line)
                if code.has_supers:
                    prefetch_to_l2(supers + 2 * args.supers_strip_step)
                unpack(at, supers, tile, False, code)
                accumulate(totals + n * height, height, tile, block, x_step, False, code)
    for n in range(streams):
        for row in range(height if n < count else 0):
            store(piece.out + places[n] + row * out_step, totals[n * height + row])


@inline
def few_rows(height: int, args: MatmulArgs, piece: Piece, x: BytePtr, code: TileCode) -> None:
    together = STREAMS // height if args.panels == 1 else 1
    for turn in range((args.panels + STREAMS - 1) // STREAMS):
        panels, task = range(turn * STREAMS, min((turn + 1) * STREAMS, args.panels)), piece.first
        while task < piece.last:
            tasks = range(task, min(task + together, piece.last))
            stream_tiles(height, args, piece, tasks, panels, x, code)
            task += together
