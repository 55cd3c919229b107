"""The gated delta rule, as the plain recurrence on one head's state, which stays in cache.

Every row does the same arithmetic, so its bits do not depend on how its sequence was cut into
steps, nor on whether it was once a draft.
"""

from typing import NamedTuple

from spmd.kernels.backend import MAX_DRAFT
from spmd.kernels.cpu.abi import DeltaRuleArgs
from spmd.kernels.cpu.native.causal_conv import SCAN_BYTES, read_scan
from spmd.kernels.cpu.native.rowwise import copy_floats, fill_zeros, squares_of
from spmd.kernels.formats import BLOCK, LANES
from spmd.kernels.ops import L2_EPSILON
from spmd.kernels.runtime.abi import BytePtr, FloatPtr
from spmd.kernels.runtime.native.language import Floats, inline
from spmd.kernels.runtime.native.memory import as_floats, float_registers
from spmd.kernels.runtime.native.vector import fma, load, sigmoid, splat, square_root, store
from spmd.kernels.step_rows import NO_SLOT, Scan

VECTORS = BLOCK // LANES  # the state's columns are independent, and go a block at a time
CHAINS = 2  # partial sums of each vector, which hide the latency of a multiply-add


class Row(NamedTuple):
    """One head's inputs, either in the step's buffers or as a draft row left them."""

    query: FloatPtr
    key: FloatPtr
    value: FloatPtr
    decay: FloatPtr
    beta: FloatPtr


@inline
def step_row(args: DeltaRuleArgs, row: int, head: int) -> Row:
    key_at = row * args.keys_width + (head + args.head_offset) // args.group * args.key_width
    return Row(
        args.queries + key_at,
        args.keys + key_at,
        args.values + (row * args.heads + head) * args.value_width,
        args.decay + row * args.decay_width + head * args.decay_channels,
        args.beta + row * args.beta_width + head,
    )


@inline
def draft_row(args: DeltaRuleArgs, slot: int, row: int, head: int) -> Row:
    """It has no query, since its result is needed only once."""
    key = args.drafts + ((slot * MAX_DRAFT + row) * args.heads + head) * args.draft_floats
    value = key + args.key_width
    beta = value + args.value_width
    return Row(key, key, value, beta + LANES, beta)


@inline
def keep_draft(args: DeltaRuleArgs, given: Row, kept: Row) -> None:
    copy_floats(given.key, kept.key, args.key_width)
    copy_floats(given.value, kept.value, args.value_width)
    kept.beta[0] = given.beta[0]
    for channel in range(args.decay_channels):
        kept.decay[channel] = given.decay[channel]


@inline
def inverse_length(x: FloatPtr, width: int) -> Floats:
    return splat(1.0) / square_root(splat(squares_of(x, width)) + splat(L2_EPSILON))


@inline
def apply_row(
    args: DeltaRuleArgs, row: Row, old: FloatPtr, new: FloatPtr, out: FloatPtr, scratch: FloatPtr
) -> None:
    """Takes the state from `old` to `new`, which may be the same memory."""
    depth, beta = args.key_width, sigmoid(splat(row.beta[0]))
    query, key, decay = scratch, scratch + depth, scratch + 2 * depth
    decayed_key = scratch + 3 * depth
    query_factor = inverse_length(row.query, depth) * splat(args.scale)
    key_factor = inverse_length(row.key, depth)
    for i in range(0, depth, LANES):
        store(query + i, load(row.query + i) * query_factor)
        store(key + i, load(row.key + i) * key_factor)
        store(decay + i, load(row.decay + i) if args.decay_channels > 1 else splat(row.decay[0]))
        store(decayed_key + i, load(key + i) * load(decay + i))

    sums, deltas = float_registers(), float_registers()
    for column in range(0, args.value_width, BLOCK):
        block = column * depth
        for n in range(CHAINS * VECTORS):
            sums[n] = splat(0.0)
        for i in range(0, depth, CHAINS):
            for n in range(CHAINS * VECTORS):
                state = load(old + block + i * BLOCK + n * LANES)
                sums[n] = fma(splat(decayed_key[i + n // VECTORS]), state, sums[n])
        for v in range(VECTORS):
            recalled = sums[v] + sums[VECTORS + v]
            deltas[v] = (load(row.value + column + v * LANES) - recalled) * beta
            sums[v] = sums[VECTORS + v] = splat(0.0)
        for i in range(0, depth, CHAINS):
            for n in range(CHAINS * VECTORS):
                at, channel = block + i * BLOCK + n * LANES, i + n // VECTORS
                state = load(old + at) * splat(decay[channel])
                state = fma(splat(key[channel]), deltas[n % VECTORS], state)
                store(new + at, state)
                sums[n] = fma(splat(query[channel]), state, sums[n])
        for v in range(VECTORS):
            store(out + column + v * LANES, sums[v] + sums[VECTORS + v])


@inline
def scan_head(args: DeltaRuleArgs, scan: Scan, head: int, scratch: FloatPtr) -> None:
    size, committed = args.key_width * args.value_width, scan.rows - scan.drafts
    states, slot_step = args.states + head * size, args.heads * size
    state = own = states + scan.slot * slot_step
    tentative, unused_out = scratch, scratch + size
    if scan.source == NO_SLOT:
        fill_zeros(own, size)
    elif scan.source != scan.slot:
        copy_floats(states + scan.source * slot_step, own, size)
    for n in range(-scan.accepted, scan.rows):
        if n < 0:
            row, out = draft_row(args, scan.slot, scan.accepted + n, head), unused_out
        else:
            row = step_row(args, scan.row + n, head)
            out = args.out + ((scan.row + n) * args.heads + head) * args.value_width
        if n >= committed:
            keep_draft(args, row, draft_row(args, scan.slot, n - committed, head))
        new = own if n < committed else tentative
        apply_row(args, row, state, new, out, unused_out + args.value_width)
        state = new
        if n >= 0 and args.snapshots[scan.row + n] != NO_SLOT:
            copy_floats(state, states + args.snapshots[scan.row + n] * slot_step, size)


@inline
def delta_rule(args: DeltaRuleArgs, first: int, last: int, scratch: BytePtr) -> None:
    """A task is one value head of one segment. Heads come first, so that long segments spread."""
    for task in range(first, last):
        head, scan = divmod(task, args.scan_count[0])
        scan_head(args, read_scan(args.scans + scan * SCAN_BYTES), head, as_floats(scratch))
