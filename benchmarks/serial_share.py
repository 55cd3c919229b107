"""Prints how much of a one-thread decode step could not be shared among threads.

python benchmarks/serial_share.py model.h5

That is all the time outside the native call, and each phase that has only one task.
"""

import ctypes
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import cyclopts
import numpy as np
from numpy.typing import NDArray

import spmd
from spmd.config import SamplingSettings
from spmd.kernels.runtime.abi import Call


def phases(table: NDArray[np.int64]) -> Iterator[tuple[slice, int]]:
    """Yields the calls between each two barriers, and how many tasks they had in the last step."""
    first = tasks = 0
    for stop, call in enumerate(map(Call._make, table.tolist()), start=1):
        rows = ctypes.c_int64.from_address(call.rows).value
        tasks += 0 if call.fuses else -(-rows // call.grain) * call.units
        if not (call.fuses or call.overlaps):
            yield slice(first, stop), tasks
            first, tasks = stop, 0


def measure(model: Path, *, depth: int = 16, steps: int = 20) -> None:
    """Each figure is a median over `steps` greedy steps, after a prompt of `depth` tokens."""
    settings = {"draft": "none", "device": "cpu", "batch": 1, "context": depth + steps + 8}
    with spmd.LLM(model, threads=1, **settings) as llm:
        engine, executable, rows = llm._engine, llm._runner.worker.executable, []
        engine.add(list(range(depth)), SamplingSettings(temperature=0, ignore_eos=True))
        while not engine.step():
            pass
        for _ in range(steps):
            started = time.monotonic_ns()
            engine.step()
            whole, calls = time.monotonic_ns() - started, np.diff(executable.timeline.clock)
            rows.append([*calls, whole - calls.sum()])
        *calls, python = np.median(rows, axis=0) / 1e6
        serial, barriers = Counter({"Python": python}), 0
        for own, tasks in phases(executable._tables[0]):
            barriers += tasks > 1
            if tasks == 1:
                serial[type(executable.timeline.ops[own.start]).__name__] += sum(calls[own])
    whole = sum(calls) + python
    print(f"A step takes {whole:.1f} ms, and has {barriers} phases that threads can share.")
    for name, ms in [*serial.most_common(), ("all serial work", serial.total())]:
        print(f"{name:>16} {ms:7.3f} ms {ms / whole:7.2%}")


if __name__ == "__main__":
    cyclopts.run(measure)
