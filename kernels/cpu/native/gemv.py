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
from spmd.kernels.runtime.native.language import FloatsPtr, inline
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
    return stream * length + step if step < length else task


@inline
def multiply_tile(
    height: int,
    args: MatmulArgs,
    at: BytePtr,
    ahead: int,
    supers: BytePtr,
    x: BytePtr,
    totals: FloatsPtr,
    format: FormatConstants,
) -> None:
    """Also asks for the tile that lies `ahead` bytes further on."""
    if NEAR:
        prefetch_tile(at + ahead, format)
    # Unpacking keeps the loads from running ahead by themselves.
    if not NEAR or (height == 1 and format.tile_bytes < 512):
        for line in range(0, format.tile_bytes, 64):
            prefetch(at + (NEAR or ahead) + line)
    if format.has_supers:
        prefetch_to_l2(supers + 2 * args.supers_strip_step)
    tile, x_step = int_registers(), args.panels * args.run_tiles * QUANTIZED_BYTES
    unpack(at, supers, tile, False, format)
    accumulate(totals, (height, 1), tile, x, x_step, False, format)


@inline
def stream_strips(
    height: int,
    args: MatmulArgs,
    tasks: TaskRange,
    streamed: range,
    x: BytePtr,
    out: FloatPtr,
    format: FormatConstants,
) -> None:
    """Multiplies some tasks' strips side by side, a tile of each at a time, in registers."""
    totals, stored = float_registers(), long_registers()
    streams, count, columns = streams_for(height), streamed.stop - streamed.start, long_registers()
    ahead = FAR if height == 1 else 2 * FAR * min(height, STREAMS)
    for n in range(streams):
        task = min(streamed.start + n, streamed.stop - 1)
        strip = strip_of_task(args, task, streams_for(tasks.rows))
        stored[n], columns[n] = stored_strip(args, tasks, strip), strip * LANES
        for row in range(height):
            totals[n * height + row] = splat(0.0)
    for k in range(args.run_tiles):
        for n in range(streams):
            if n > 0 and n >= count:
                continue
            at = run_at(args, 0, stored[n], format.tile_bytes) + k * format.tile_bytes
            supers, block = supers_at(args, stored[n], k, format), x + k * QUANTIZED_BYTES
            multiply_tile(height, args, at, ahead, supers, block, totals + n * height, format)
    for n in range(streams):
        for row in range(height if n < count else 0):
            store(out + columns[n] + row * args.strips * LANES, totals[n * height + row])


@inline
def stream_panels(
    height: int,
    args: MatmulArgs,
    strip: int,
    panels: range,
    ahead: int,
    x: BytePtr,
    out: FloatPtr,
    format: FormatConstants,
) -> None:
    """Adds the products of some panels of one stored strip to `out`."""
    totals, out_step = float_registers(), args.strips * LANES
    for row in range(height):
        totals[row] = load(out + row * out_step) if panels.start > 0 else splat(0.0)
    run, k = run_at(args, panels.start, strip, format.tile_bytes), panels.start * args.run_tiles
    at, turn = run, k + args.run_tiles
    while k < panels.stop * args.run_tiles:  # one loop, since a run is often a single tile
        supers, block = supers_at(args, strip, k, format), x + k * QUANTIZED_BYTES
        multiply_tile(height, args, at, ahead, supers, block, totals, format)
        at, k = at + format.tile_bytes, k + 1
        if k == turn:
            at = run = run + args.panel_step
            turn += args.run_tiles
    for row in range(height):
        store(out + row * out_step, totals[row])


@inline
def rows_per_pass(rows: int) -> int:
    passes = (rows + MAX_HEIGHT - 1) // MAX_HEIGHT
    return (rows + passes - 1) // passes


@inline
def gemv_by_strips(args: MatmulArgs, tasks: TaskRange, x: BytePtr, format: FormatConstants) -> None:
    together, most = streams_for(tasks.rows), rows_per_pass(tasks.rows)
    task, row = tasks.first, 0
    while task < tasks.last:
        streamed = range(task, min(task + together, tasks.last))
        block = x + row * args.run_tiles * QUANTIZED_BYTES
        out, rows = tasks.out + row * args.strips * LANES, min(most, tasks.rows - row)
        for height in range(1, MAX_HEIGHT + 1):
            if rows == height:
                stream_strips(height, args, tasks, streamed, block, out, format)
        row += rows
        if row == tasks.rows:
            task, row = task + together, 0


@inline
def gemv_by_panels(args: MatmulArgs, tasks: TaskRange, x: BytePtr, format: FormatConstants) -> None:
    """A matrix of several panels has each expert's strips together."""
    # With narrow panels or many rows, fewer would load and store the totals too often.
    side_by_side = STREAMS if args.run_tiles > 2 and tasks.rows <= 4 else 4
    most, strips = rows_per_pass(tasks.rows), tasks.last - tasks.first
    run_bytes = args.run_tiles * format.tile_bytes
    strips_ahead = min(max(PANEL_AHEAD // run_bytes, 1), strips)
    for n in range((args.panels + side_by_side - 1) // side_by_side):
        panels = range(n * side_by_side, min((n + 1) * side_by_side, args.panels))
        # What follows the tasks' last strip is their first in the next panels.
        gap = side_by_side * args.panel_step - strips * run_bytes
        gap = gap if panels.stop < args.panels else -panels.start * args.panel_step
        strip, row = tasks.first, 0
        while strip < tasks.last:
            ahead = strips_ahead * run_bytes + (gap if strip + strips_ahead >= tasks.last else 0)
            block = x + row * args.panels * args.run_tiles * QUANTIZED_BYTES
            out, rows = tasks.out + (row * args.strips + strip) * LANES, min(most, tasks.rows - row)
            stored = tasks.expert * args.strips + strip
            for height in range(1, MAX_HEIGHT + 1):
                if rows == height:
                    stream_panels(height, args, stored, panels, ahead, block, out, format)
            row += rows
            if row == tasks.rows:
                strip, row = strip + 1, 0


@inline
def gemv(args: MatmulArgs, tasks: TaskRange, x: BytePtr, format: FormatConstants) -> None:
    if args.panels == 1:
        gemv_by_strips(args, tasks, x, format)
    else:
        gemv_by_panels(args, tasks, x, format)
