"""Persistent threads that run a call table, with no Python inside a step."""

import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from spmd.kernels.runtime.abi import (
    STATE_WORDS,
    STEPPING,
    Kernel,
    KernelFunction,
    PoolArgs,
    Table,
    pointer,
    record,
)

LEAD = Kernel("spmd.kernels.runtime.native.schedule:lead")
FOLLOW = Kernel("spmd.kernels.runtime.native.schedule:follow")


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
        self._state = allocate((1 + threads, STATE_WORDS), np.int64)
        self._scratch = [allocate((scratch_bytes,), np.uint8) for _ in range(threads)]
        self._args = record(PoolArgs(pointer(self._table), pointer(self._state), threads))
        self._lead, self._follow = (KernelFunction(addresses[role]) for role in (LEAD, FOLLOW))
        self._closed = False
        self._wake = [threading.Event() for _ in range(1, threads)]
        self._followers = [
            threading.Thread(target=self._serve, args=(thread, wake), daemon=True)
            for thread, wake in enumerate(self._wake, start=1)
        ]
        for follower in self._followers:
            follower.start()

    def step(self, calls: NDArray[np.int64], clock: NDArray[np.int64]) -> None:
        """Fills `clock` with the nanoseconds at which each call began, and the last one ended."""
        self._table[:] = pointer(calls), pointer(clock)
        self._state[0, STEPPING] = 1  # first, or a woken follower might give up before it begins
        try:
            for wake in self._wake:
                wake.set()
            self._lead(pointer(self._args), len(calls), 0, pointer(self._scratch[0]))
        finally:
            self._state[0, STEPPING] = 0

    def close(self) -> None:
        self._closed = True
        for wake, follower in zip(self._wake, self._followers, strict=True):
            wake.set()
            follower.join()

    def _serve(self, thread: int, wake: threading.Event) -> None:
        while wake.wait():
            wake.clear()  # before following, so that a wake-up which comes meanwhile is kept
            if self._closed:
                return
            self._follow(pointer(self._args), thread, 0, pointer(self._scratch[thread]))
