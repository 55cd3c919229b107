"""Integer weights times activations rounded to int8. A task is one strip of 16 weight rows.

Each output is one chain of multiply-adds over the tiles of its row, in column order, so its
bits depend neither on the number of rows in the step nor on how the work is blocked.
"""

from spmd.kernels.cpu.abi import ROUNDED_BYTES, BytePtr, FloatPtr, MatmulArgs, TileCode
from spmd.kernels.cpu.native.dot import (
    NARROW,
    begin_dots,
    code_parts,
    dot,
    dots_before_overflow,
    end_dots,
)
from spmd.kernels.cpu.native.language import FloatsPtr, Ints, IntsPtr, inline
from spmd.kernels.cpu.native.memory import (
    as_floats,
    as_int_vectors,
    as_ints,
    float_registers,
    int_registers,
    prefetch,
)
from spmd.kernels.cpu.native.target import ISA
from spmd.kernels.cpu.native.tiles import bit_field, tile_quad, tile_scales
from spmd.kernels.cpu.native.vector import (
    float_bits,
    fma,
    from_bits,
    load,
    splat,
    splat_int,
    store,
    to_floats,
)
from spmd.kernels.formats import BLOCK, LANES, QUADS

TALLEST = min(ISA.vectors // 2, 8)  # rows that share each load of a weight
DEPTH = 32  # tiles unpacked at a time; they stay in L1 and their activations in L2
AHEAD = 2304  # bytes between a prefetch and its use


@inline
def unpacked_vectors(code: TileCode) -> int:
    return 1 + QUADS * code_parts(code.bits)


@inline
def unpack(tile: BytePtr, into: IntsPtr, code: TileCode) -> None:
    """The scales, then each part of each quad, ready for `dot`."""
    parts = code_parts(code.bits)
    width = code.bits // parts
    into[0] = float_bits(tile_scales(tile))
    for part in range(parts):
        for quad in range(QUADS):
            codes = tile_quad(tile, quad, code)
            into[1 + part * QUADS + quad] = bit_field(codes, part * width, width)


@inline
def zero_offset(block: BytePtr) -> Ints:
    return splat_int(as_ints(block + BLOCK)[1])


@inline
def accumulate(
    totals: FloatsPtr, height: int, tile: IntsPtr, x: BytePtr, x_step: int, code: TileCode
) -> None:
    """Adds an unpacked tile's product with one block from each of `height` rows."""
    exact, sums = int_registers(), int_registers()
    run = dots_before_overflow(code.bits)
    for row in range(height):
        exact[row] = splat_int(0) if NARROW else zero_offset(x + row * x_step)
    for start in range(QUADS * code_parts(code.bits) // run):
        for step in range(run):
            quad = start * run + step
            codes = tile[1 + quad]
            for row in range(height):
                activations = splat_int(as_ints(x + row * x_step)[quad % QUADS])
                if step == 0:
                    sums[row] = begin_dots(exact[row], codes, activations)
                else:
                    sums[row] = dot(sums[row], codes, activations)
        for row in range(height):
            exact[row] = end_dots(exact[row], sums[row], start * run // QUADS)
    for row in range(height):
        if NARROW:  # wide sums start from the offset for free; narrow ones would spill it
            exact[row] = exact[row] + zero_offset(x + row * x_step)
        scale = from_bits(tile[0]) * splat(as_floats(x + row * x_step + BLOCK)[0])
        totals[row] = fma(to_floats(exact[row]), scale, totals[row])


@inline
def prefetch_tile(tile: BytePtr, code: TileCode) -> None:
    for line in range((code.tile_bytes + 63) // 64):
        prefetch(tile + 64 * line)


@inline
def one_row(args: MatmulArgs, first: int, last: int, code: TileCode) -> None:
    """Decoding is bound by memory: unpack in registers, and keep the reads coming."""
    tile, total = int_registers(), float_registers()
    run_bytes = args.run_tiles * code.tile_bytes
    panel_bytes, task_bytes = args.strips * run_bytes, (last - first) * run_bytes
    panels_ahead, bytes_ahead = divmod(AHEAD, task_bytes)
    near = panels_ahead * panel_bytes + bytes_ahead
    far = near + panel_bytes - task_bytes  # past these strips, on into the next panel
    if args.panels == 1:
        near = far = AHEAD
    for panel in range(args.panels):
        at = args.weights + panel * panel_bytes + first * run_bytes
        left = task_bytes
        for strip in range(first, last):
            out, x = args.out + strip * LANES, args.x + panel * args.run_tiles * ROUNDED_BYTES
            total[0] = load(out) if panel > 0 else splat(0.0)
            for k in range(args.run_tiles):
                prefetch_tile(at + (near if left > bytes_ahead else far), code)
                unpack(at, tile, code)
                accumulate(total, 1, tile, x + k * ROUNDED_BYTES, 0, code)
                at += code.tile_bytes
                left -= code.tile_bytes
            store(out, total[0])


@inline
def row_block(
    height: int,
    tiles: IntsPtr,
    depth: int,
    x: BytePtr,
    x_step: int,
    out: FloatPtr,
    out_step: int,
    resume: bool,
    code: TileCode,
) -> None:
    totals = float_registers()
    for row in range(height):
        totals[row] = load(out + row * out_step) if resume else splat(0.0)
        prefetch(out + (height + row) * out_step)
    for k in range(depth):
        tile = tiles + k * unpacked_vectors(code)
        accumulate(totals, height, tile, x + k * ROUNDED_BYTES, x_step, code)
    for row in range(height):
        store(out + row * out_step, totals[row])


@inline
def many_rows(args: MatmulArgs, first: int, last: int, tiles: IntsPtr, code: TileCode) -> None:
    """Prefill is bound by arithmetic: unpack each tile once, for all rows."""
    rows, blocks = args.rows[0], args.panels * args.run_tiles
    x_step, out_step = blocks * ROUNDED_BYTES, args.strips * LANES
    run_bytes = args.run_tiles * code.tile_bytes
    for start in range(0, blocks, DEPTH):
        depth = min(DEPTH, blocks - start)
        for strip in range(first, last):
            panel, within = divmod(start, args.run_tiles)
            for k in range(depth):
                run = args.weights + (panel * args.strips + strip) * run_bytes
                tile = run + within * code.tile_bytes
                prefetch_tile(tile + run_bytes, code)
                unpack(tile, tiles + k * unpacked_vectors(code), code)
                within += 1
                if within == args.run_tiles:
                    panel, within = panel + 1, 0
            row = 0
            for halvings in range(4):
                height = TALLEST >> halvings
                while height > 0 and row + height <= rows:
                    x = args.x + row * x_step + start * ROUNDED_BYTES
                    out = args.out + row * out_step + strip * LANES
                    row_block(height, tiles, depth, x, x_step, out, out_step, start > 0, code)
                    row += height


@inline
def matmul(args: MatmulArgs, first: int, last: int, scratch: BytePtr, code: TileCode) -> None:
    if args.rows[0] == 1:
        one_row(args, first, last, code)
    else:
        many_rows(args, first, last, as_int_vectors(scratch), code)
