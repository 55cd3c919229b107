"""Every rank's ops and waits on one timeline, in the JSON that Perfetto opens."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from spmd.distributed.messages import broadcast
from spmd.distributed.mpi import blocking
from spmd.distributed.world import World
from spmd.io.output_file import check_own_file, replace_own_file
from spmd.kernels import ops
from spmd.kernels.backend import Segment, Timeline

log = logging.getLogger(__name__)
MAX_ENTRIES = 2_000_000  # over all ranks
OPENING = b'{"traceEvents":['
# Other profilers write this format too, so the mark includes the first event.
MARK = rb"\A" + re.escape(
    OPENING + b'{"name":"process_name","ph":"M","pid":0,"tid":0,"args":{"name":"rank 0 on '
)


class _Recorded(NamedTuple):
    rows: int
    timeline: Timeline
    started: int
    ended: int


def check_trace_path(path: Path) -> None:
    check_own_file(path, MARK, "trace")


class Recorder:
    def __init__(self, world: World, path: Path) -> None:
        """All ranks call this together."""
        self._world, self._path = world, path
        self._zero = _shared_zero(world)
        self._steps: list[_Recorded] = []
        self._entries_left = MAX_ENTRIES // world.size

    def add(self, batch: Sequence[Segment], timeline: Timeline, started: int, ended: int) -> None:
        self._entries_left -= len(timeline.ops)
        if self._entries_left >= 0:
            rows, clock = sum(len(segment.tokens) for segment in batch), timeline.clock.copy()
            self._steps.append(_Recorded(rows, timeline._replace(clock=clock), started, ended))

    def write(self) -> None:
        """All ranks call this together."""
        own = b",".join(map(msgspec.json.encode, self._events()))
        comm, sizes = self._world.comm, self._world.collect(len(own), int)
        everyone = [bytearray(own), *map(bytearray, sizes[1:])] if self._world.is_root else []
        for rank, events in enumerate(everyone[1:], start=1):
            with blocking:
                comm.Recv(events, rank)
        if not everyone:
            with blocking:
                comm.Send(own, 0)
        with self._world.together():
            if everyone:
                content = OPENING + b",".join(everyone) + b"]}\n"
                replace_own_file(self._path, content, MARK, "trace")
                cut = f", which ends after {len(self._steps)} steps" * (self._entries_left < 0)
                log.info("Wrote %s%s. Open it at ui.perfetto.dev.", self._path, cut)

    def _events(self) -> Iterator[dict[str, Any]]:
        place = {"pid": self._world.rank, "tid": 0}

        def event(name: str, kind: str, start: int, stop: int, **args: object) -> dict[str, Any]:
            times = {"ts": (start - self._zero) / 1e3, "dur": (stop - start) / 1e3}
            return {"name": name, "cat": kind, "ph": "X", **place, **times, "args": args}

        yield {"name": "process_name", "ph": "M", **place, "args": {"name": self._world.label}}
        for number, (rows, timeline, started, ended) in enumerate(self._steps):
            yield event("step", "step", started, ended, number=number, rows=rows)
            entries = zip(timeline.ops, pairwise(timeline.clock.tolist()), strict=True)
            for op, run in groupby(entries, lambda entry: entry[0]):
                spans = [span for _, span in run]
                kind = "sync" if isinstance(op, ops.Collective) else "compute"
                yield event(type(op).__name__, kind, spans[0][0], spans[-1][1], **_details(op))
            yield event("DistributedSampler", "sampling", int(timeline.clock[-1]), ended)


def _details(op: ops.Op) -> dict[str, object]:
    names = (getattr(op, field, None) for field in ("weight", "gate", "down", "table"))
    return next(({"weight": name} for name in names if name), {})


def _shared_zero(world: World) -> int:
    """Returns this host's clock at the trace's time zero, by the fastest of some round trips."""
    comm, zero = world.comm, time.monotonic_ns()
    is_host_leader = world.collect(world.neighbours.rank == 0, bool)
    elapsed = np.zeros(1, np.int64)
    for rank in (rank for rank in range(1, world.size) if is_host_leader[rank]):
        if world.is_root:
            for _ in range(16):
                with blocking:
                    comm.Recv(elapsed, rank)
                    elapsed[0] = time.monotonic_ns() - zero
                    comm.Send(elapsed, rank)
        elif world.rank == rank:
            trips = []
            for _ in range(16):
                sent = time.monotonic_ns()
                with blocking:
                    comm.Sendrecv_replace(elapsed, 0, source=0)
                back = time.monotonic_ns()
                trips.append((back - sent, (sent + back) // 2 - int(elapsed[0])))
            zero = min(trips)[1]
    return broadcast(world.neighbours, zero, int)
