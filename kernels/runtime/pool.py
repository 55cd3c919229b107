"""Persistent threads that run a call table, with no Python inside a step."""

import ctypes
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from spmd.kernels.runtime.abi import (
    CLOSED,
    NODE_WORDS,
    PHASE,
    SEMAPHORE,
    Kernel,
    KernelFunction,
    PoolArgs,
    Table,
    pointer,
    record,
)

LEAD = Kernel("spmd.kernels.runtime.native.schedule:lead")
FOLLOW = Kernel("spmd.kernels.runtime.native.schedule:follow")
_libc = ctypes.CDLL(None)


def allocate(shape: Sequence[int], dtype: DTypeLike, is_sparse: bool = False) -> NDArray[Any]:
    """Page-aligned zeros, which take no memory until they are touched."""
    memory = mmap.mmap(-1, max(prod(shape) * np.dtype(dtype).itemsize, 1), mmap.MAP_PRIVATE)
    if is_sparse:  # huge pages would make all of it take memory at the first few touches
        with suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(tuple(shape), dtype, memory)


class Pool:
    def __init__(self, addresses: dict[Kernel, int], threads: int, scratch_bytes: int) -> None:
        self.scratch_bytes = scratch_bytes
        self._table = np.zeros(len(Table._fields), np.int64)
        leaves = 1 << (threads - 1).bit_length()
        self._tree = allocate((2 * leaves * NODE_WORDS,), np.int64)
        self._semaphore = ctypes.c_void_p(pointer(self._tree[SEMAPHORE:]))
        _libc.sem_init(self._semaphore, 0, 0)
        self._scratch = [allocate((scratch_bytes,), np.uint8) for _ in range(threads)]
        self._args = record(PoolArgs(pointer(self._table), pointer(self._tree), leaves, threads))
        self._lead, self._follow = (KernelFunction(addresses[role]) for role in (LEAD, FOLLOW))
        self._followers = [
            threading.Thread(target=self._serve, args=(thread,), daemon=True)
            for thread in range(1, threads)
        ]
        for follower in self._followers:
            follower.start()

    def step(self, calls: NDArray[np.int64], clock: NDArray[np.int64]) -> None:
        """Fills `clock` with the nanoseconds at which each call began, and the last one ended.

        Calls that threads share between the same two barriers all begin together.
        """
        self._table[:] = pointer(calls), pointer(clock)
        self._lead(pointer(self._args), len(calls), 0, pointer(self._scratch[0]))

    def close(self) -> None:
        self._tree[PHASE] = CLOSED
        for _ in self._followers:
            _libc.sem_post(self._semaphore)
        for follower in self._followers:
            follower.join()
        self._tree[:] = 0  # so that the leader can still run a step, by itself

    def _serve(self, thread: int) -> None:
        self._follow(pointer(self._args), thread, 0, pointer(self._scratch[thread]))
