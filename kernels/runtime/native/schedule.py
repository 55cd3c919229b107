"""Runs the call table on several threads, with work stealing.

A phase is the calls between two barriers. The leader hands one out by writing one word, from which
each thread works out its own range of chunks. A thread works through that range, then steals from
the far end of the others', so a slow or sleeping thread delays nobody.

The ranges are the leaves of a binary tree, stored as a heap. Its nodes tell thieves which subtrees
have nothing left, and count finished chunks as a combining tree barrier does.
"""

from typing import NamedTuple

from spmd.kernels.runtime.abi import (
    CLOSED,
    FIRST_CALL,
    LAST_CALL,
    NODE_WORDS,
    PHASE,
    SEMAPHORE,
    SLEEPERS,
    TASKS,
    BytePtr,
    Call,
    LongPtr,
    PoolArgs,
    Table,
)
from spmd.kernels.runtime.native.language import inline
from spmd.kernels.runtime.native.memory import call_address, reader
from spmd.kernels.runtime.native.waiting import (
    YIELDS,
    atomic_add,
    atomic_load,
    atomic_store,
    back_off,
    compare_and_swap,
    nanoseconds,
    semaphore_post,
    semaphore_wait,
)

DRAINED, FINISHED = 0, 8  # words of an inner node: the number of a phase, and a count of chunks
ROOT = 1
FAN_IN = 4  # finished chunks are counted at every second level
MAX_CHUNKS = 8  # of a range, since smaller ones would cut up the reads
# A thread claims a quarter of what is left, so that even a core at a quarter of the others' speed
# ends its first claim in time.
CLAIM_DIVISOR = 4
CHUNK_BITS, NUMBER_SHIFT = 4, 16
CHUNK_MASK = (1 << CHUNK_BITS) - 1
MAX_RANGES = (1 << (NUMBER_SHIFT - CHUNK_BITS)) - 1
CALL_BYTES = 8 * len(Call._fields)
read_call, read_table = reader(Call), reader(Table)


class Phase(NamedTuple):
    number: int  # it only ever grows, so a thread that comes late can claim nothing
    ranges: int
    chunks: int  # in each range


@inline
def pack(number: int, high: int, low: int) -> int:
    """Makes the word of a Phase, or of a range: a phase's number, its next chunk and its end."""
    return (number << NUMBER_SHIFT) | (high << CHUNK_BITS) | low


@inline
def unpack(word: int) -> tuple[int, int, int]:
    return word >> NUMBER_SHIFT, (word >> CHUNK_BITS) & MAX_RANGES, word & CHUNK_MASK


@inline
def node(pool: PoolArgs, leaf: int, leaves: int) -> LongPtr:
    """Returns the root of the subtree of so many leaves that has this one."""
    return pool.tree + (pool.leaves + leaf) // leaves * NODE_WORDS


@inline
def finished(pool: PoolArgs) -> LongPtr:
    return pool.tree + ROOT * NODE_WORDS + FINISHED


@inline
def call_at(pool: PoolArgs, index: int) -> Call:
    return read_call(read_table(pool.table).calls + index * CALL_BYTES)


@inline
def tasks_of(call: Call) -> int:
    return (call.rows[0] + call.grain - 1) // call.grain * call.units


@inline
def run_chunks(pool: PoolArgs, phase: Phase, start: int, stop: int, scratch: BytePtr) -> None:
    """A phase's tasks are those of its calls in turn, except that fused calls share theirs."""
    tasks, chunks = pool.tree[TASKS], phase.ranges * phase.chunks
    first, last = tasks * start // chunks, tasks * stop // chunks
    for index in range(pool.tree[FIRST_CALL], pool.tree[LAST_CALL] + 1):
        call = call_at(pool, index)
        own = tasks_of(call)
        if max(first, 0) < min(last, own):
            call_address(call.function, call.args, max(first, 0), min(last, own), scratch)
        if not call.fuses:
            first, last = first - own, last - own


@inline
def count_finished(pool: PoolArgs, phase: Phase, owner: int, chunks: int) -> None:
    """Whoever finishes a subtree resets its count, and carries it up."""
    leaves = FAN_IN
    while leaves < phase.ranges:
        count = node(pool, owner, leaves) + FINISHED
        whole = min(leaves, phase.ranges - (owner & -leaves)) * phase.chunks
        if atomic_add(count, chunks) + chunks < whole:
            return
        atomic_store(count, 0)
        leaves, chunks = leaves * FAN_IN, whole
    atomic_add(finished(pool), chunks)


@inline
def drain(pool: PoolArgs, phase: Phase, owner: int, is_own: bool, scratch: BytePtr) -> None:
    """Runs what is left of a range. One that still names an earlier phase is whole."""
    word, done = node(pool, owner, 1), 0
    while True:
        seen = atomic_load(word)
        number, first, last = unpack(seen)
        if number < phase.number:
            first, last = 0, phase.chunks
        if number > phase.number or first == last:
            break
        count = (last - first + CLAIM_DIVISOR - 1) // CLAIM_DIVISOR
        rest = (first + count, last) if is_own else (first, last - count)
        if compare_and_swap(word, seen, pack(phase.number, *rest)):
            start = owner * phase.chunks + (first if is_own else last - count)
            run_chunks(pool, phase, start, start + count, scratch)
            done += count
    if done:
        count_finished(pool, phase, owner, done)


@inline
def is_drained(pool: PoolArgs, phase: Phase, leaf: int, leaves: int) -> bool:
    if leaf & -leaves >= phase.ranges:
        return True
    return leaves > 1 and atomic_load(node(pool, leaf, leaves) + DRAINED) >= phase.number


@inline
def is_under_way(pool: PoolArgs, phase: Phase, thread: int) -> bool:
    """Only the leader watches the count, so that its cache line has one reader."""
    if thread == 0:
        return atomic_load(finished(pool)) < phase.ranges * phase.chunks
    return atomic_load(pool.tree + PHASE) == pack(*phase)


@inline
def work(pool: PoolArgs, phase: Phase, thread: int, scratch: BytePtr) -> None:
    """Drains the ranges, nearest in the tree first, and skips the subtrees that others drained."""
    visited = 0
    while visited < pool.leaves and (visited == 0 or is_under_way(pool, phase, thread)):
        owner, leaves = thread ^ visited, visited & -visited
        while leaves and not is_drained(pool, phase, owner, leaves):
            leaves //= 2
        if not leaves:
            drain(pool, phase, owner, visited == 0, scratch)
        visited += max(leaves, 1)
        leaves = visited & -visited  # of the largest subtree that ends here
        if 1 < leaves < phase.ranges and not is_drained(pool, phase, owner, leaves):
            atomic_store(node(pool, owner, leaves) + DRAINED, phase.number)


@inline
def wake_two(pool: PoolArgs) -> None:
    """A thread that wakes to a new phase does this too, so nobody has to wake every thread."""
    for _ in range(2):
        sleepers = atomic_load(pool.tree + SLEEPERS)
        while sleepers and not compare_and_swap(pool.tree + SLEEPERS, sleepers, sleepers - 1):
            sleepers = atomic_load(pool.tree + SLEEPERS)
        if sleepers:
            semaphore_post(pool.tree + SEMAPHORE)


@inline
def share(pool: PoolArgs, first: int, last: int, tasks: int, scratch: BytePtr) -> None:
    """Runs calls `first` to `last`, inclusive, as a phase of all threads."""
    ranges = min(tasks, pool.threads, MAX_RANGES)
    chunks = min((tasks + ranges - 1) // ranges, MAX_CHUNKS)
    phase = Phase((pool.tree[PHASE] >> NUMBER_SHIFT) + 1, ranges, chunks)
    finished(pool)[0] = 0
    pool.tree[FIRST_CALL], pool.tree[LAST_CALL], pool.tree[TASKS] = first, last, tasks
    atomic_store(pool.tree + PHASE, pack(*phase))
    wake_two(pool)
    work(pool, phase, 0, scratch)
    tries = 0
    while is_under_way(pool, phase, 0):
        back_off(tries)
        tries += 1


@inline
def lead(pool: PoolArgs, calls: int, _: int, scratch: BytePtr) -> None:
    """Runs one step. A phase of one task, as every collective is, stays on this thread."""
    clock, first, tasks = read_table(pool.table).clock, 0, 0
    for last in range(calls):
        call = call_at(pool, last)
        tasks += 0 if call.fuses else tasks_of(call)
        if call.fuses or call.overlaps:
            continue
        is_shared = tasks > 1 and pool.threads > 1
        for index in range(first, last + 1):
            clock[index], call = nanoseconds(), call_at(pool, index)
            if not is_shared and tasks_of(call) > 0:
                call_address(call.function, call.args, 0, tasks_of(call), scratch)
        if is_shared:
            share(pool, first, last, tasks, scratch)
        first, tasks = last + 1, 0
    clock[calls] = nanoseconds()


@inline
def follow(pool: PoolArgs, thread: int, _: int, scratch: BytePtr) -> None:
    """Helps with phases until the pool is closed. It sleeps once none has come for a while."""
    seen, tries = 0, YIELDS
    while seen != CLOSED:
        word = atomic_load(pool.tree + PHASE)
        if word != seen:
            seen, tries, phase = word, 0, Phase(*unpack(word))
            if word != CLOSED and thread < phase.ranges:
                work(pool, phase, thread, scratch)
        elif tries < YIELDS:
            back_off(tries)
            tries += 1
        else:
            atomic_add(pool.tree + SLEEPERS, 1)
            while not semaphore_wait(pool.tree + SEMAPHORE):
                pass
            if atomic_load(pool.tree + PHASE) != seen:  # or idle threads would wake each other
                wake_two(pool)
