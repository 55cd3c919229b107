"""Rearranging rows head by head, for latent attention."""

from spmd.kernels.cpu.abi import ConcatArgs, SortByHeadArgs
from spmd.kernels.cpu.native.experts import GROUP_WORDS
from spmd.kernels.cpu.native.rowwise import copy_floats, task_rows
from spmd.kernels.runtime.abi import BytePtr
from spmd.kernels.runtime.native.language import inline


@inline
def sort_by_head(args: SortByHeadArgs, first: int, last: int, scratch: BytePtr) -> None:
    """One task."""
    rows = args.rows[0]
    for head in range(args.heads):
        group = args.groups + head * GROUP_WORDS
        group[0], group[1], group[2] = head, head * rows, rows
        for row in range(rows):
            slot, source = head * rows + row, row * args.heads + head
            args.sources[slot], args.slots[source] = source, slot
    args.slot_count[0], args.group_count[0] = rows * args.heads, args.heads


@inline
def concat(args: ConcatArgs, first: int, last: int, scratch: BytePtr) -> None:
    for row in task_rows(args.rows, first, last):
        for head in range(row * args.heads, (row + 1) * args.heads):
            out = args.out + head * (args.first_width + args.second_width)
            copy_floats(args.first + head * args.first_width, out, args.first_width)
            second = args.second + head * args.second_width
            copy_floats(second, out + args.first_width, args.second_width)
