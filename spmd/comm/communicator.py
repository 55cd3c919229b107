"""Runs a Program's collectives over MPI, as the `Communicator` that the backends call."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.comm import wire
from spmd.comm.algorithms import CHUNKS, Kind, messages
from spmd.comm.group import MPI_PATH, SHARED_PATH, CollectivePath, Group
from spmd.comm.native.abi import PlayArgs
from spmd.comm.script import PLAY, Player, Script
from spmd.comm.tuning import Tuner, Tuning
from spmd.comm.window import BARRIER
from spmd.comm.wire import Wire
from spmd.distributed.messages import all_gather
from spmd.distributed.mpi import MPI
from spmd.kernels import ops
from spmd.kernels.communicator import Transfer
from spmd.kernels.formats import Floats
from spmd.kernels.runtime.abi import Kernel, LongPtr, pointer
from spmd.kernels.runtime.compiler import Compiler
from spmd.topology.discovery import Topology

Memory = Callable[[ops.Buffer], Floats]
MAX_CACHED_SCRIPTS = 128  # more than a step has, since those in use must stay alive
MIN_OVERLAP_ROWS = 32
PASS_BYTES_PER_S = 10e9  # overlapping splits a step, and so reads the weights twice


class CollectiveConfig(NamedTuple):
    """A rank's settings for collectives: the wire format, and the choice of algorithms."""

    wire: str
    collectives: str
    may_overlap: bool  # not in a pipeline, whose stages must cut a step alike, nor on a GPU


class MpiCommunicator:
    def __init__(
        self,
        comm: MPI.Comm,
        group: Group,
        sync: CollectiveConfig,
        program: ops.Program,
        weight_bytes: int,
        compiler: Compiler,
    ) -> None:
        self._group, self._sync, self.program = group, sync, program
        self._comm, self._compiler = comm, compiler
        self._collectives = [
            op for op in program.ops if isinstance(op, ops.AllReduce | ops.AllGather)
        ]
        self._pass_seconds = weight_bytes / PASS_BYTES_PER_S
        self._is_tuned = (
            len(group.hosts) > 1 and sync.collectives != "mpi" and bool(self._collectives)
        )
        self._tuning: Tuning | None = None
        tags = range(2 if self._is_tuned and sync.may_overlap else 1)
        self._players = [Player(comm, tag, compiler) for tag in tags]
        self.channels = [
            _Channel(self, own, other)
            for own, other in zip(self._players, reversed(self._players), strict=True)
        ]
        self.overlaps = cache(self._overlaps)
        self.sent = self.received = 0  # bytes of payload, so far
        self.paths: list[str] = []  # of the latest step

    @property
    def kernels(self) -> list[Kernel]:
        encoded = [
            op for op in self.program.collectives if not isinstance(op, ops.Send | ops.Receive)
        ]
        wires = set(map(self._wire, encoded))
        wires |= {each.plain for each in wires} | ({self._tuned_wire} if self._is_tuned else set())
        return [PLAY, BARRIER, *(k for each in wires for k in each.kernels)] if wires else []

    def for_program(self, program: ops.Program) -> "MpiCommunicator":
        """Returns one for a small program that the same group runs between steps of this one's."""
        sync = self._sync._replace(may_overlap=False)
        return MpiCommunicator(self._comm, self._group, sync, program, 0, self._compiler)

    def tune(self, topology: Topology, tuned: "MpiCommunicator | None" = None) -> None:
        """All ranks of the group call this together, before the first step.

        `tuned` is another of the same group, whose tuning may serve.
        """
        kinds = sorted({_kind(op) for op in self._collectives})
        if tuned and tuned._tuning and tuned._tuning.covers(kinds):
            self._tuning = tuned._tuning
        elif self._is_tuned:
            tuner = Tuner(self._group, self._players[0], self._tuned_wire, self._sync.collectives)
            links = topology.measured_links(self._group.peers.ranks)
            self._tuning = tuner.tune(kinds, links=links)
            self._pass_seconds = max(all_gather(self._group.comm, self._pass_seconds, float))

    def close(self) -> None:
        self._group.close()

    def describe(self) -> list[str]:
        if not self._tuning:
            return []
        kinds = dict.fromkeys(map(_kind, self._collectives))
        ring = " ".join(str(self._group.peers.ranks[peer]) for peer in self._tuning.ring)
        return [*(f"{kind}: {self._tuning.describe(kind)}" for kind in kinds), f"ring: {ring}"]

    def write(
        self, script: Script, op: ops.Collective, rows: int, memory: Memory
    ) -> tuple[str, CollectivePath]:
        """Adds the op to `script`. Returns the name of its wire format, and its path."""
        x = memory(op.x)[: rows * op.x.slots]
        if isinstance(op, ops.Send | ops.Receive):
            post = script.send if isinstance(op, ops.Send) else script.receive
            for message in messages(x.view(np.uint8).ravel(), CHUNKS[0]):
                for rank in op.targets if isinstance(op, ops.Send) else [op.source]:
                    post(rank, message)
            return "f32", CollectivePath("pipeline")
        if isinstance(op, ops.AllToAll):
            self._group.all_to_all(script, op, x, memory(op.out)[:rows], format := self._wire(op))
            return format.name, CollectivePath("alltoall")
        format, path = self._wire(op), self._path(op, rows)
        if isinstance(op, ops.AllReduce):
            self._group.all_reduce(script, x, format, path)
        else:
            self._group.all_gather(script, x, op.widths, memory(op.out)[: len(x)], format, path)
        return format.name, path

    @property
    def _tuned_wire(self) -> Wire:
        return Wire(self._sync.wire, wire.LONG_BLOCK)

    def _wire(self, op: ops.AllReduce | ops.AllGather | ops.AllToAll) -> Wire:
        return wire.wire_of(op, self._sync.wire if self._is_tuned else "f32")

    def _size(self, op: ops.AllReduce | ops.AllGather, rows: int) -> int:
        width = op.x.width if isinstance(op, ops.AllReduce) else op.out.width
        return self._wire(op).size(rows * op.x.slots * width)

    def _path(self, op: ops.AllReduce | ops.AllGather, rows: int) -> CollectivePath:
        if self._tuning:
            return self._tuning.path(_kind(op), self._size(op, rows))
        return MPI_PATH if self._sync.collectives == "mpi" else SHARED_PATH

    def _overlaps(self, rows: int) -> bool:
        if not (tuning := self._tuning) or len(self.channels) == 1 or rows < MIN_OVERLAP_ROWS:
            return False
        seconds = sum(tuning.seconds(_kind(op), self._size(op, rows)) for op in self._collectives)
        return seconds * tuning.hidden > self._pass_seconds


class _Channel:
    """One stream of collectives. Two let a microbatch compute while the other communicates."""

    def __init__(self, communicator: MpiCommunicator, player: Player, other: Player) -> None:
        self._communicator, self._player, self._other = communicator, player, other
        self._starts: dict[ops.Collective, NDArray[np.int64]] = {}  # layers share theirs
        self._uses: Counter[ops.Collective] = Counter()
        self._script = lru_cache(MAX_CACHED_SCRIPTS)(self._write)

    def bind(self, op: ops.Collective, rows: LongPtr, memory: Memory) -> Transfer:
        self._memory = memory
        self._uses[op] += 1
        start = self._starts.setdefault(op, np.zeros(2, np.int64))
        own, other = pointer(self._player.cursor), pointer(self._other.cursor)
        poll = PlayArgs(rows, pointer(start), own, other, starts=0, waits=0)
        return Transfer(PLAY, poll._replace(starts=1), poll, poll._replace(waits=1))

    def prepare(self, counts: Sequence[int]) -> None:
        communicator, paths = self._communicator, []
        for op, uses in self._uses.items():
            if rows := counts[op.x.rows]:
                script, path = self._script(op, rows)
                self._starts[op][:] = script.start
                communicator.sent += uses * script.sent
                communicator.received += uses * script.received
                paths.append(path)
        communicator.paths = list(dict.fromkeys(paths))

    def _write(self, op: ops.Collective, rows: int) -> tuple[Script, str]:
        script = Script(self._player)
        return script, "{} {}".format(*self._communicator.write(script, op, rows, self._memory))


def _kind(op: ops.AllReduce | ops.AllGather) -> Kind:
    return "allreduce" if isinstance(op, ops.AllReduce) else "allgather"
