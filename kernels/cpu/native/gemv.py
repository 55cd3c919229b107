"""The integer matmul of a few rows, as in a decode step or an expert, which is bound by memory.

A processor's own read-ahead starts slowly, and an expert's weights lie in runs too short for it
to get going. So a thread reads several streams at once: panels, or else strips that lie far apart.
"""

from spmd.kernels.cpu.abi import QUANTIZED_BYTES, MatmulArgs
from spmd.kernels.cpu.native.dot import PAIRS
from spmd.kernels.cpu.native.integer_tile import accumulate, unpack
from spmd.kernels.cpu.native.matmul_tasks import TaskRange, run_at, stored_strip, supers_at
from spmd.kernels.cpu.native.tiles import prefetch_tile
from spmd.kernels.formats import LANES, FormatConstants
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import (
    float_registers,
    int_registers,
    long_registers,
    prefetch,
    prefetch_to_l2,
)
from spmd.kernels.runtime.native.target import ISA
from spmd.kernels.runtime.native.vector import load, splat, store

STREAMS, FAR, NEAR = ISA.prefetch
PANEL_AHEAD = 2304  # bytes
MAX_HEIGHT = min(ISA.vectors // 2, 8)  # rows that are multiplied as the weights stream by
# Further passes find the weights in cache, but unpack them again, and cannot pair their rows.
MAX_ROWS = MAX_HEIGHT if PAIRS else 3 * MAX_HEIGHT


@inline
def streams_for(rows: int) -> int:
    """More rows leave registers for fewer."""
    return max(STREAMS // rows, 1)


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
    out: FloatPtr,
    format: FormatConstants,
) -> None:
    """Multiplies some tasks' strips side by side, a tile of each at a time, in registers."""
    tile, totals, stored = int_registers(), float_registers(), long_registers()
    x_step, out_step = args.panels * args.run_tiles * QUANTIZED_BYTES, args.strips * LANES
    streams, count, columns = streams_for(height), streamed.stop - streamed.start, long_registers()
    strip_ahead = FAR if height == 1 else 2 * FAR * min(height, STREAMS)
    ahead = PANEL_AHEAD if args.panels > 1 else strip_ahead
    for n in range(streams):
        task = min(streamed.start + n, streamed.stop - 1)
        strip = strip_of_task(args, task, streams_for(tasks.rows))
        stored[n], columns[n] = stored_strip(args, tasks, strip), strip * LANES
        for row in range(height):
            so_far = out + columns[n] + row * out_step
            totals[n * height + row] = load(so_far) if panels.start > 0 else splat(0.0)
    for panel in range(panels.start, panels.stop):
        for within in range(args.run_tiles):
            k = panel * args.run_tiles + within
            block = x + k * QUANTIZED_BYTES
            for n in range(streams):
                if n > 0 and n >= count:
                    continue
                at = run_at(args, panel, stored[n], format.tile_bytes) + within * format.tile_bytes
                supers = supers_at(args, stored[n], k, format)
                if NEAR:
                    prefetch_tile(at + ahead, format)
                # Unpacking keeps the loads from running ahead by themselves.
                if not NEAR or (height == 1 and format.tile_bytes < 512):
                    for line in range(0, format.tile_bytes, 64):
                        prefetch(at + (NEAR or ahead) + line)
                if format.has_supers:
                    prefetch_to_l2(supers + 2 * args.supers_strip_step)
                unpack(at, supers, tile, False, format)
                accumulate(totals + n * height, (height, 1), tile, block, x_step, False, format)
    for n in range(streams):
        for row in range(height if n < count else 0):
            store(out + columns[n] + row * out_step, totals[n * height + row])


@inline
def gemv(args: MatmulArgs, tasks: TaskRange, x: BytePtr, format: FormatConstants) -> None:
    together = streams_for(tasks.rows) if args.panels == 1 else 1
    passes = (tasks.rows + MAX_HEIGHT - 1) // MAX_HEIGHT
    rows_per_pass = (tasks.rows + passes - 1) // passes
    # With narrow panels or many rows, fewer would load and store the totals too often.
    side_by_side = STREAMS if args.run_tiles > 2 and tasks.rows <= 4 else 4
    for n in range((args.panels + side_by_side - 1) // side_by_side):
        panels = range(n * side_by_side, min((n + 1) * side_by_side, args.panels))
        task, row = tasks.first, 0
        while task < tasks.last:
            streamed = range(task, min(task + together, tasks.last))
            block = x + row * args.panels * args.run_tiles * QUANTIZED_BYTES
            out, rows = tasks.out + row * args.strips * LANES, min(rows_per_pass, tasks.rows - row)
            for height in range(1, MAX_HEIGHT + 1):
                if rows == height:
                    stream_tiles(height, args, tasks, streamed, panels, block, out, format)
            row += rows
            if row == tasks.rows:
                task, row = task + together, 0
