"""Merges the results of attention over each rank's pages of a split cache."""

from spmd.kernels.cpu.abi import MergeAttentionArgs
from spmd.kernels.cpu.native.rowwise import fill_zeros
from spmd.kernels.cpu.native.softmax import LOWEST_SCORE, copy_scaled
from spmd.kernels.formats import LANES
from spmd.kernels.ops import LSE_WIDTH
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.vector import exp, fma, load, maximum, splat, store


@inline
def merge_attention(args: MergeAttentionArgs, first: int, last: int, scratch: BytePtr) -> None:
    """A task is one head of one row."""
    width, step = args.head_width, args.head_width + LSE_WIDTH
    for task in range(first, last):
        row, head = divmod(task, args.heads)
        parts, out = args.x + (row * args.ranks * args.heads + head) * step, args.out + task * width
        peak = sink = splat(args.sinks[head]) if args.has_sinks else splat(LOWEST_SCORE)
        for rank in range(args.ranks):
            peak = maximum(peak, load(parts + rank * args.heads * step + width))
        total = exp(sink - peak) if args.has_sinks else splat(0.0)
        fill_zeros(out, width)
        for rank in range(args.ranks):
            part = parts + rank * args.heads * step
            weight = exp(load(part + width) - peak)
            total = total + weight
            for i in range(0, width, LANES):
                store(out + i, fma(load(part + i), weight, load(out + i)))
        copy_scaled(out, splat(1.0) / total, out, width)
