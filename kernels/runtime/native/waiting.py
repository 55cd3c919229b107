"""Atomics, the clock, and ways to wait."""
# mypy: disable-error-code="no-any-return"

import time

from llvmlite import ir
from numba.core import cgutils

from spmd.kernels.runtime.abi import LongPtr
from spmd.kernels.runtime.native.language import Builder, call, inline, instruction
from spmd.kernels.runtime.native.memory import I32, I64
from spmd.kernels.runtime.native.target import ISA

SPINS = 200  # a few microseconds
YIELDS = 20_000  # a few milliseconds more, if no other thread wants the core


@instruction
def atomic_load(b: Builder, address: LongPtr) -> int:
    return b.load_atomic(address, "acquire", 8)


@instruction
def atomic_store(b: Builder, address: LongPtr, value: int) -> None:
    b.store_atomic(value, address, "release", 8)


@instruction
def atomic_add(b: Builder, address: LongPtr, value: int) -> int:
    """Returns the value before."""
    return b.atomic_rmw("add", address, value, "acq_rel")


@instruction
def compare_and_swap(b: Builder, address: LongPtr, old: int, new: int) -> bool:
    return b.extract_value(b.cmpxchg(address, old, new, "acq_rel", "acquire"), 1)


@instruction
def nanoseconds(b: Builder) -> int:
    now = cgutils.alloca_once(b, ir.ArrayType(I64, 2))
    call(b, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), now)
    seconds, rest = (b.extract_value(b.load(now), n) for n in range(2))
    return b.add(b.mul(seconds, I64(10**9)), rest)


@instruction
def pause(b: Builder) -> None:
    if ISA.machine == "x86_64":
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif ISA.machine == "aarch64":
        call(b, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield


@instruction
def yield_core(b: Builder) -> None:
    call(b, "sched_yield", I32)


@instruction
def nap(b: Builder) -> None:
    call(b, "usleep", I32, I32(100))


@instruction
def semaphore_post(b: Builder, semaphore: LongPtr) -> None:
    call(b, "sem_post", I32, semaphore)


@instruction
def semaphore_wait(b: Builder, semaphore: LongPtr) -> bool:
    """Returns False if a signal cut it short."""
    return b.icmp_signed("==", call(b, "sem_wait", I32, semaphore), I32(0))


@inline
def back_off(tries: int) -> None:
    """Spins, then offers the core to whoever shares it, then sleeps."""
    if tries < SPINS:
        pause()
    elif tries < YIELDS:
        yield_core()
    else:
        nap()
