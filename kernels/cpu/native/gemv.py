"""The integer matmul of a decode step, which is bound by memory.

A processor's own read-ahead starts slowly, and an expert's weights lie in runs too short for it
to get going. So a thread reads several streams at once: panels, or else strips that lie far apart.
"""

from spmd.kernels.cpu.abi import QUANTIZED_BYTES, MatmulArgs
from spmd.kernels.cpu.native.integer_tile import accumulate, unpack
from spmd.kernels.cpu.native.matmul_tasks import TaskRange, run_at, stored_strip, supers_at
from spmd.kernels.cpu.native.tiles import prefetch_tile
from spmd.kernels.formats import LANES, FormatConstants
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

STREAMS = 4  # for one row; more rows leave registers for fewer
# Bytes between a prefetch and its use, as measured best on Zen 4.
AHEAD, NEAR = 2304, 256  # into L2, and on into L1


@inline
def strip_of_task(args: MatmulArgs, task: int, streams: int) -> int:
    """Returns a task's strip. Tasks cycle through the streams, so that each is read in order."""
    length, (step, stream) = args.strips // streams, divmod(task, streams)
    return stream * length + step if args.panels == 1 and step < length else task


@inline
def stream_tiles(
    height: int,
    args: MatmulArgs,
    tasks: TaskRange,
    streamed: range,
    panels: range,
    x: BytePtr,
    format: FormatConstants,
) -> None:
    """Multiplies some tasks' strips side by side, a tile of each at a time, in registers."""
    tile, totals, stored = int_registers(), float_registers(), long_registers()
    x_step, out_step = args.panels * args.run_tiles * QUANTIZED_BYTES, args.strips * LANES
    streams, count, columns = STREAMS // height, streamed.stop - streamed.start, long_registers()
    strip_ahead = AHEAD // 2 if height == 1 else AHEAD * height
    ahead = AHEAD if args.panels > 1 else strip_ahead
    for n in range(streams):
        strip = strip_of_task(args, min(streamed.start + n, streamed.stop - 1), streams)
        stored[n], columns[n] = stored_strip(args, tasks, strip), strip * LANES
        for row in range(height):
            out = tasks.out + columns[n] + row * out_step
            totals[n * height + row] = load(out) if panels.start > 0 else splat(0.0)
    for panel in range(panels.start, panels.stop):
        for within in range(args.run_tiles):
            k = panel * args.run_tiles + within
            block = x + k * QUANTIZED_BYTES
            for n in range(streams):
                if n > 0 and n >= count:
                    continue
                at = run_at(args, panel, stored[n], format.tile_bytes) + within * format.tile_bytes
                supers = supers_at(args, stored[n], k, format)
                prefetch_tile(at + ahead, format)
                if height == 1 and format.bits < 8:  # unpacking keeps the loads from running ahead
                    for line in range(0, format.tile_bytes, 64):
                        prefetch(at + NEAR + line)
                if format.has_supers:
                    prefetch_to_l2(supers + 2 * args.supers_strip_step)
                unpack(at, supers, tile, False, format)
                accumulate(totals + n * height, (height, 1), tile, block, x_step, False, format)
    for n in range(streams):
        for row in range(height if n < count else 0):
            store(tasks.out + columns[n] + row * out_step, totals[n * height + row])


@inline
def gemv(
    height: int, args: MatmulArgs, tasks: TaskRange, x: BytePtr, format: FormatConstants
) -> None:
    together = STREAMS // height if args.panels == 1 else 1
    for n in range((args.panels + STREAMS - 1) // STREAMS):
        panels = range(n * STREAMS, min((n + 1) * STREAMS, args.panels))
        task = tasks.first
        while task < tasks.last:
            streamed = range(task, min(task + together, tasks.last))
            stream_tiles(height, args, tasks, streamed, panels, x, format)
            task += together
