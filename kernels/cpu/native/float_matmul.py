"""Float weights times f32 activations: unquantised layers, and attention's two products."""

from typing import NamedTuple

from spmd.kernels.cpu.abi import MatmulArgs
from spmd.kernels.cpu.native.matmul_tasks import TaskRange, run_at, stored_strip, tasks_at
from spmd.kernels.cpu.native.tiles import float_bytes, load_floats
from spmd.kernels.formats import BLOCK, LANES, FormatConstants
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_floats, float_registers, opaque, prefetch_to_l2
from spmd.kernels.runtime.native.target import ISA
from spmd.kernels.runtime.native.vector import fma, load, splat, store

ACCUMULATORS = ISA.vectors * 3 // 4
DEPTH = 256  # columns multiplied at a time when there are several rows, to keep them in cache


class Product(NamedTuple):
    """out[row, lane] (+)= sum over k < depth of x[row, k] * weights[k, lane]"""

    out: FloatPtr
    out_step: int
    x: FloatPtr
    x_step: int
    weights: BytePtr
    weights_step: int  # in weights
    upcoming: BytePtr  # weights to prefetch, laid out like these
    depth: int
    resume: bool


@inline
def microkernel(p: Product, row: int, height: int, lane: int, vectors: int, dtype: int) -> None:
    """Computes `height` rows by `vectors` vectors of the product, in registers."""
    totals, weights = float_registers(), float_registers()
    out, x = p.out + row * p.out_step + lane, p.x + row * p.x_step
    for r in range(height):
        for v in range(vectors):
            at = out + r * p.out_step + v * LANES
            totals[r * vectors + v] = load(at) if p.resume else splat(0)
    for k in range(opaque(p.depth)):
        prefetch_to_l2(p.upcoming + (k * vectors * LANES + lane * p.depth) * float_bytes(dtype))
        for v in range(vectors):
            weights[v] = load_floats(p.weights, k * p.weights_step + lane + v * LANES, dtype)
        for r in range(height):
            factor = splat(x[r * p.x_step + k])
            for v in range(vectors):
                totals[r * vectors + v] = fma(factor, weights[v], totals[r * vectors + v])
    for r in range(height):
        for v in range(vectors):
            store(out + r * p.out_step + v * LANES, totals[r * vectors + v])


@inline
def multiply(p: Product, rows: int, lanes: int, max_vectors: int, dtype: int) -> None:
    """`lanes` is a multiple of `max_vectors` vectors, the most that one microkernel may span."""
    # A layer's rows lie a multiple of 4 KB apart, and so compete for one set's 8 ways in L1.
    row, max_height = 0, min(ACCUMULATORS, 8 if max_vectors == 1 else 12)
    for halvings in range(4):
        height = max_height if halvings == 0 else 8 >> halvings
        vectors = max_vectors if height * max_vectors <= ACCUMULATORS else 1
        while height <= max_height and row + height <= rows:
            for n in range(lanes // (vectors * LANES)):
                microkernel(p, row, height, n * vectors * LANES, vectors, dtype)
            row += height


@inline
def multiply_tasks(args: MatmulArgs, tasks: TaskRange, format: FormatConstants) -> None:
    panel_width, column_bytes = args.run_tiles * BLOCK, format.tile_bytes // BLOCK
    x = as_floats(args.x) + tasks.first_row * args.panels * panel_width
    depth = panel_width if tasks.rows == 1 else min(DEPTH, panel_width)
    ahead = 128 if depth == panel_width else panel_width
    for panel in range(args.panels):
        for chunk in range((panel_width + depth - 1) // depth):
            column = panel * panel_width + chunk * depth
            for strip in range(tasks.first, tasks.last):
                run = run_at(args, panel, stored_strip(args, tasks, strip), format.tile_bytes)
                product = Product(
                    tasks.out + strip * LANES,
                    args.strips * LANES,
                    x + column,
                    args.panels * panel_width,
                    run + chunk * depth * column_bytes,
                    LANES,
                    run + (chunk * depth + ahead) * column_bytes,
                    min(depth, panel_width - chunk * depth),
                    column > 0,
                )
                multiply(product, tasks.rows, LANES, 1, format.float_type)


@inline
def matmul(
    args: MatmulArgs, first: int, last: int, scratch: BytePtr, format: FormatConstants
) -> None:
    while first < last:
        tasks = tasks_at(args, first, last)
        multiply_tasks(args, tasks, format)
        first += tasks.last - tasks.first
