"""The short convolution over a sequence's rows that comes before the delta rule."""

from spmd.kernels.backend import MAX_DRAFT
from spmd.kernels.cpu.abi import ConvArgs
from spmd.kernels.cpu.native.rowwise import copy_floats, fill_zeros
from spmd.kernels.formats import LANES
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import as_floats, reader
from spmd.kernels.runtime.native.vector import fma, load, sigmoid, splat, store
from spmd.kernels.step_rows import NO_SLOT, Scan

SCAN_BYTES = 8 * len(Scan._fields)
read_scan = reader(Scan)


@inline
def convolve_head(args: ConvArgs, scan: Scan, head: int, window: FloatPtr) -> None:
    """Lines up the state, the accepted draft rows and the segment's rows in `window`."""
    width, stride = args.head_width, args.heads * args.head_width
    size = (args.taps - 1) * width
    states, slot_step = args.states + head * size, args.heads * size
    drafts = args.drafts + scan.slot * MAX_DRAFT * stride + head * width
    x, weight = args.x + scan.row * stride + head * width, args.weight + head * args.taps * width
    if scan.source == NO_SLOT:
        fill_zeros(window, size)
    else:
        copy_floats(states + scan.source * slot_step, window, size)
    for row in range(scan.accepted):
        copy_floats(drafts + row * stride, window + size + row * width, width)
    window += scan.accepted * width
    for row in range(scan.rows):
        copy_floats(x + row * stride, window + size + row * width, width)

    for row in range(scan.rows):
        for i in range(0, width, LANES):
            total = splat(0.0)
            for tap in range(args.taps):
                seen = load(window + (row + tap) * width + i)
                total = fma(seen, load(weight + tap * width + i), total)
            store(x + row * stride + i, total * sigmoid(total))
        snapshot = args.snapshots[scan.row + row]
        if snapshot != NO_SLOT:
            copy_floats(window + (row + 1) * width, states + snapshot * slot_step, size)

    window += (scan.rows - scan.drafts) * width
    copy_floats(window, states + scan.slot * slot_step, size)
    for row in range(scan.drafts):
        copy_floats(window + size + row * width, drafts + row * stride, width)


@inline
def causal_conv(args: ConvArgs, first: int, last: int, scratch: BytePtr) -> None:
    """A task is one head of one segment."""
    for task in range(first, last):
        head, scan = divmod(task, args.scan_count[0])
        convolve_head(args, read_scan(args.scans + scan * SCAN_BYTES), head, as_floats(scratch))
