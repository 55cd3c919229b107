"""Runs the call table on several threads, with work stealing.

The leader divides each call's tasks into one range per thread. A thread works through its own
range, then steals from the far end of the others', so a slow or sleeping thread delays nobody.
A range is one atomic word: the call, its next task and its end.
"""

from spmd.kernels.runtime.abi import (
    MIN_CHUNK,
    STATE_WORDS,
    STEPPING,
    UNFINISHED,
    BytePtr,
    Call,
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
)

TASK_BITS = 22
TASK_MASK = (1 << TASK_BITS) - 1
# A thread claims a quarter of what is left, so that even a core at a quarter of the others' speed
# ends its first chunk in time.
CHUNK_DIVISOR = 4
MAX_CHUNKS = 8  # of a range, since smaller ones would cut up the reads
CALL_BYTES = 8 * len(Call._fields)
read_call, read_table = reader(Call), reader(Table)


@inline
def task_range(call: int, first: int, last: int) -> int:
    return (call << (2 * TASK_BITS)) | (first << TASK_BITS) | last


@inline
def drain(pool: PoolArgs, owner: int, is_own: bool, scratch: BytePtr) -> int:
    """Runs what is left of a thread's range, in chunks. Returns the number of tasks done."""
    word, done = pool.state + (1 + owner) * STATE_WORDS, 0
    while True:
        seen = atomic_load(word)
        index = seen >> (2 * TASK_BITS)
        first, last = (seen >> TASK_BITS) & TASK_MASK, seen & TASK_MASK
        if first == last:
            return done
        count = (last - first + CHUNK_DIVISOR - 1) // CHUNK_DIVISOR
        count = max(count, atomic_load(pool.state + MIN_CHUNK))
        count = min(count, last - first)
        rest = seen + (count << TASK_BITS) if is_own else seen - count
        if compare_and_swap(word, seen, rest):
            start = first if is_own else last - count
            call = read_call(read_table(pool.table).calls + index * CALL_BYTES)
            call_address(call.function, call.args, start, start + count, scratch)
            done += count


@inline
def work(pool: PoolArgs, thread: int, scratch: BytePtr) -> None:
    done = 0
    for distance in range(pool.threads):
        done += drain(pool, (thread + distance) % pool.threads, distance == 0, scratch)
    atomic_add(pool.state + UNFINISHED, -done)


@inline
def lead(pool: PoolArgs, calls: int, _: int, scratch: BytePtr) -> None:
    """Runs one step. A call of one task, as every collective is, stays on this thread."""
    table = read_table(pool.table)
    for index in range(calls):
        table.clock[index] = nanoseconds()
        call = read_call(table.calls + index * CALL_BYTES)
        tasks = (call.rows[0] + call.grain - 1) // call.grain * call.units
        if tasks > 1 and pool.threads > 1:
            atomic_add(pool.state + UNFINISHED, tasks)
            atomic_store(pool.state + MIN_CHUNK, tasks // (MAX_CHUNKS * pool.threads))
            for owner in range(pool.threads):
                first, last = tasks * owner // pool.threads, tasks * (owner + 1) // pool.threads
                atomic_store(pool.state + (1 + owner) * STATE_WORDS, task_range(index, first, last))
            work(pool, 0, scratch)
        elif tasks > 0:
            call_address(call.function, call.args, 0, tasks, scratch)
        tries = 0
        while not call.overlaps and atomic_load(pool.state + UNFINISHED) > 0:
            back_off(tries)
            tries += 1
    table.clock[calls] = nanoseconds()


@inline
def follow(pool: PoolArgs, thread: int, _: int, scratch: BytePtr) -> None:
    """Helps with steps, and returns once none has come for a while."""
    word, tries = pool.state + (1 + thread) * STATE_WORDS, 0
    while tries < YIELDS or atomic_load(pool.state + STEPPING):
        seen = atomic_load(word)
        first, last = (seen >> TASK_BITS) & TASK_MASK, seen & TASK_MASK
        if first == last:
            back_off(tries)
            tries += 1
        else:
            work(pool, thread, scratch)
            tries = 0
