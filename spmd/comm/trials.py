"""The benchmark's cases: each collective by every algorithm, with NumPy's result as a check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.comm import wire
from spmd.comm.algorithms import ALL_GATHERS, ALL_REDUCES, CHUNKS, Kind, Peers, all_to_all, messages
from spmd.comm.group import MPI_PATH, SHARED_PATH, CollectivePath, Group
from spmd.comm.script import Player, Script
from spmd.comm.tuning import Tuning
from spmd.comm.wire import Wire
from spmd.distributed.mpi import MPI
from spmd.kernels.formats import LANES, Floats

ERRORS = {"f32": 1e-6, "f16": 1e-3, "q8": 1e-2}  # of quantising values of up to 1 once
TOKEN_WIDTH, ACTIVE_EXPERTS = 1024, 8


class Entry(NamedTuple):
    algorithm: str
    path: CollectivePath
    wire: str
    script: Script


class Trial(NamedTuple):
    entries: list[Entry]
    count_wrong: Callable[[Entry], int]  # plays it once
    bus_factor: float  # nccl-tests' ratio of the bytes on each link to the size


@dataclass(frozen=True)
class Trials:
    group: Group  # of all ranks, with a network between some of them
    default: Group  # as a model would have it
    player: Player
    tuning: Tuning | None  # if there are several hosts
    wire: Wire

    def make(self, op: str, size: int) -> Trial:
        ranks, count = self.group.comm.size, size // 4
        if op == "allreduce":
            return self._all_reduce(max(count // self.wire.values, 1) * self.wire.values)
        if op == "allgather":
            return self._all_gather(max(count // ranks // LANES, 1) * LANES)
        if op == "alltoall":
            return self._all_to_all(np.full((ranks, ranks), max(count // ranks, 1)))
        # Each rank's tokens go to their experts' ranks, and some ranks are more popular.
        rng, copies = np.random.default_rng(0), max(count // TOKEN_WIDTH, ACTIVE_EXPERTS)
        width = max(count // copies, 1)
        routed = rng.multinomial(copies, rng.dirichlet([8] * ranks), ranks) * width
        return self._all_to_all(routed if op == "dispatch" else routed.T)

    def _all_reduce(self, count: int) -> Trial:
        comm, x = self.group.comm, np.zeros((1, count), np.float32)
        expected = sum(_pattern(rank, count) for rank in range(comm.size))

        def count_wrong(entry: Entry) -> int:
            x[:] = _pattern(comm.rank, count)
            entry.script.play()
            levels = comm.size if entry.algorithm == "ring" else 1 + (comm.size - 1).bit_length()
            roundings = comm.size * levels
            wrong = np.count_nonzero(~(np.abs(x - expected) <= roundings * ERRORS[entry.wire]))
            x[:] = 0  # which stays finite however often it is summed
            return int(wrong)

        entries = self._entries(
            "allreduce",
            self.wire,
            count,
            lambda group, script, path: group.all_reduce(script, x, self.wire, path),
        )
        return Trial(list(entries), count_wrong, 2 * (comm.size - 1) / comm.size)

    def _all_gather(self, each: int) -> Trial:
        comm = self.group.comm
        x, out = _pattern(comm.rank, each)[None], np.zeros((1, each * comm.size), np.float32)
        expected = np.concatenate([_pattern(rank, each) for rank in range(comm.size)])

        def write(group: Group, script: Script, path: CollectivePath) -> None:
            group.all_gather(script, x, (each,) * comm.size, out, wire.F32, path)

        entries = list(self._entries("allgather", wire.F32, out.size, write))
        return Trial(entries, partial(_count_unequal, out, expected), 1 - 1 / comm.size)

    def _all_to_all(self, counts: NDArray[np.int64]) -> Trial:
        """`counts` is [from, to]."""
        comm, me = self.group.comm, self.group.comm.rank
        x, out = _pattern(me, counts[me].sum()), np.zeros(counts[:, me].sum(), np.float32)
        starts = np.cumsum(counts, axis=1) - counts
        expected = np.concatenate(
            [_pattern(n, starts[n, me] + counts[n, me])[starts[n, me] :] for n in range(comm.size)]
        )
        arrivals = np.cumsum(counts[:, me]) - counts[:, me]
        layout = np.array([counts[me], starts[me], counts[:, me], arrivals], np.int32)
        theirs, ours = Script(self.player), Script(self.player)
        theirs.mpi("MPI_Alltoallv", x, *layout[:2], MPI.FLOAT, out, *layout[2:], MPI.FLOAT, comm)
        outgoing, incoming = (
            [messages(piece.view(np.uint8), CHUNKS[0]) for piece in np.split(data, borders[1:])]
            for data, borders in ((x, starts[me]), (out, arrivals))
        )
        for own, place in zip(outgoing[me], incoming[me], strict=True):
            ours.send(me, own)
            ours.receive(me, place)
        all_to_all(
            ours, Peers(tuple(range(comm.size)), me, tuple(range(comm.size))), outgoing, incoming
        )
        entries = [
            Entry("mpi", MPI_PATH, "f32", theirs),
            Entry("direct", CollectivePath("direct", CHUNKS[0]), "f32", ours),
        ]
        return Trial(entries, partial(_count_unequal, out, expected), 1 - 1 / comm.size)

    def _entries(
        self,
        kind: Kind,
        format: Wire,
        count: int,
        write: Callable[[Group, Script, CollectivePath], None],
    ) -> Iterator[Entry]:
        """An algorithm has an entry for each chunk size that makes a difference."""
        paths, size = [("mpi", MPI_PATH)], format.size(count)
        if self.tuning:
            chunks = [
                chunk for n, chunk in enumerate(CHUNKS) if not n or size > min(chunk, CHUNKS[0])
            ]
            names = ALL_REDUCES if kind == "allreduce" else ALL_GATHERS
            paths += [(name, CollectivePath(name, chunk)) for name in names for chunk in chunks]
        tuning = self.tuning if self.default is self.group else None
        paths.append(("auto", tuning.path(kind, size) if tuning else SHARED_PATH))
        for name, path in paths:
            script = Script(self.player)
            write(self.default if name == "auto" else self.group, script, path)
            yield Entry(name, path, format.name if path.chunk else "f32", script)


def _pattern(rank: int, count: int) -> Floats:
    return np.resize(np.random.default_rng(rank).uniform(-1, 1, 4093).astype(np.float32), count)


def _count_unequal(out: Floats, expected: Floats, entry: Entry) -> int:
    out[:] = np.nan
    entry.script.play()
    return int(np.count_nonzero(out != expected))
