"""How fast this rank reads weights and multiplies, measured with the real kernels."""

import logging
import mmap
import resource
import time
from collections import Counter
from contextlib import ExitStack, closing, nullcontext
from typing import NamedTuple

import numpy as np

from spmd.distributed.world import World
from spmd.io.cache_folder import DiskCache
from spmd.io.header import Header
from spmd.kernels import ops
from spmd.kernels.backend import Backend, Capacity, Executable, Segment
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import BLOCK, LANES, Matrix
from spmd.topology.cluster import Speeds

log = logging.getLogger(__name__)
SIDE = 2048  # of each matrix
ROWS = 64
MIN_BYTES = 1 << 22
MAX_BYTES = 1 << 28  # more than a processor's caches hold
MAX_DRIFT = 1.35  # a rank that has become this many times faster or slower has changed
LONG_SLICE_SECONDS = 1e-3


class ProbeWeights(NamedTuple):
    """The format and bytes of the weights to measure on, at most a rank's share of the model."""

    format: str
    size: int

    @classmethod
    def like(cls, header: Header | None, ranks: int, memory: float) -> "ProbeWeights":
        sizes = header.bytes_by_format() if header else Counter(q4_0=MAX_BYTES * ranks)
        share = min(sizes.total() / ranks, memory / 2)
        size = int(np.clip(share, MIN_BYTES, MAX_BYTES))
        power_of_two = 1 << (size.bit_length() - 1)
        return cls(sizes.most_common(1)[0][0], power_of_two)


class Probe(NamedTuple):
    backend: Backend
    threads: int
    weights: ProbeWeights

    def speeds(self, world: World, takes_part: bool, afresh: bool = False) -> Speeds | None:
        """Returns this rank's speeds, from the cache if a brief measurement agrees with it.

        All ranks call this together, so that they compete for a host as they will in a step.
        Every distinct result is cached, so a rank that recovers its speed gets its old plan back.
        """
        place = world.host, world.neighbours.rank, world.neighbours.size
        key = place, self.backend.name, self.backend.kernels, self.threads, self.weights
        memo = DiskCache("speeds", key, list[Speeds])
        known = memo.read() or []
        found = _matching(known, self._measure(world, takes_part, is_brief=True))
        if not world.any(takes_part and (afresh or not found)):
            return found
        if world.is_root:
            log.info("Measuring each rank's speed; later starts will reuse that.")
        speeds = self._measure(world, takes_part, is_brief=False)
        if not takes_part:
            return None
        earlier = _matching(known, speeds)
        if earlier and not afresh:
            return earlier
        memo.write([*(each for each in known if each != earlier), speeds])
        return speeds

    def alone(self) -> Speeds:
        return self._measure(None, takes_part=True, is_brief=False)

    def _measure(self, world: World | None, takes_part: bool, is_brief: bool) -> Speeds:
        """A brief measurement finds only the int8 rate, and any stalls."""
        own = self.weights.format
        trials = [(own, 0, ROWS, 0.03 if is_brief else 0.3)]
        trials += [] if is_brief else [(own, self.weights.size, 1, 1.2), ("f16", 0, ROWS, 0.2)]
        rates, stalled = [0.0] * 3, 0.0
        with ExitStack() as stack:
            with world.together() if world else nullcontext():
                weights = [_matrices(format, size) for format, size, *_ in trials if takes_part]
                bound = [stack.enter_context(closing(self._bind(each))) for each in weights]
            for n, (executable, matrices) in enumerate(zip(bound, weights, strict=True)):
                *_, rows, seconds = trials[n]
                steps, lost = _repeat(executable, rows, seconds)
                size = sum(matrix.size for matrix in matrices.values())
                rates[n] = steps * (size if rows == 1 else 2 * rows * SIDE * SIDE)
                stalled = lost if rows == 1 or is_brief else stalled
        if world:
            world.barrier()
        # A thread that waits for a device is idle, but not stalled.
        return Speeds(rates[1], rates[0], rates[2], stalled * (self.backend.name == "cpu"))

    def _bind(self, matrices: dict[str, Matrix]) -> Executable:
        x, out = ops.Buffer("x", SIDE), ops.Buffer("out", SIDE)
        program = ops.Program(tuple(ops.Matmul(x, name, out) for name in matrices), out)
        bound = self.backend.bind(program, matrices, Capacity(ROWS, (2,), 1, ROWS))
        bound.write(x, np.ones((ROWS, SIDE), np.float32))
        return bound


def _matrices(name: str, size: int) -> dict[str, Matrix]:
    format, strips, tiles = FORMATS[name], SIDE // LANES, SIDE // BLOCK
    shapes = (1, strips, tiles * format.tile_bytes), (strips, tiles // -1)
    data_bytes = strips * tiles * format.tile_bytes
    each = data_bytes + strips * tiles // format.super_tiles * format.super_bytes
    memory = mmap.mmap(-1, max(size // each, 1) * each)  # shared, so in small pages, as files are
    rows = np.frombuffer(memory, np.uint8).reshape(-1, each)
    rows[:] = 0x31  # an ordinary number in every format
    return {
        str(n): Matrix(
            format,
            row[:data_bytes].reshape(shapes[0]),
            row[data_bytes:].reshape(shapes[1]) if format.super_bytes else None,
        )
        for n, row in enumerate(rows)
    }


def _repeat(bound: Executable, rows: int, seconds: float) -> tuple[float, float]:
    """Returns steps per second, and the fraction of time lost to other programs in long slices."""
    batch, steps, busy = [Segment([0] * rows, 0, [range(2)])], 0, 0
    bound.run(batch)
    before, started = resource.getrusage(resource.RUSAGE_THREAD), time.perf_counter()
    while (wall := time.perf_counter() - started) < seconds:
        bound.run(batch)
        steps, busy = steps + 1, busy + int(bound.timeline.clock[-1] - bound.timeline.clock[0])
    after = resource.getrusage(resource.RUSAGE_THREAD)
    lost = wall - (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    has_long_slices = lost > LONG_SLICE_SECONDS * (after.ru_nivcsw - before.ru_nivcsw)
    stalled = min(lost / wall, 0.9) if has_long_slices and lost > wall / 5 else 0.0
    return steps / busy * 1e9, stalled


def _matching(known: list[Speeds], now: Speeds) -> Speeds | None:
    for each in known:
        is_close = 1 / MAX_DRIFT < now.int8_ops_per_s / each.int8_ops_per_s < MAX_DRIFT
        if is_close and bool(now.stalled) == bool(each.stalled):
            return each
    return None
