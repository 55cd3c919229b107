"""A collective as a script: a table of calls to MPI and to kernels, with their arguments in place.

Algorithms are plain Python that writes a script once. A compiled step then plays it.
"""

import ctypes
from collections.abc import Iterable
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from spmd.comm.native.abi import ConvertArgs, Instruction, PlayArgs
from spmd.comm.wire import Wire
from spmd.distributed.mpi import MPI, blocking
from spmd.kernels.formats import Bytes
from spmd.kernels.runtime.abi import Kernel, KernelFunction, pointer, record
from spmd.kernels.runtime.compiler import Compiler
from spmd.kernels.runtime.pool import allocate

PLAY = Kernel("spmd.comm.native.player:play")
MAX_REQUESTS = 1 << 20
_ALWAYS = np.ones(1, np.int32)


class Player:
    """The MPI tag, staging buffers and cursor of scripts that run one after another."""

    def __init__(self, comm: MPI.Comm, tag: int, compiler: Compiler) -> None:
        self.comm, self.tag = comm, tag
        self.address = cache(lambda kernel: compiler.load([kernel])[kernel])
        self.cursor = np.zeros(2, np.int64)
        self.done = np.zeros(1, np.int32)
        self.status = np.zeros(16, np.int64)
        self.requests = allocate((MAX_REQUESTS,), np.int64)
        self._stores: dict[str, Bytes] = {}

    def stage(self, name: str, *shape: int) -> Bytes:
        if name not in self._stores or len(self._stores[name]) < prod(shape):
            self._stores[name] = allocate((4 * prod(shape),), np.uint8)
        return self._stores[name][: prod(shape)].reshape(shape)


class Script:
    def __init__(self, player: Player) -> None:
        self.player = player
        self.sent = self.received = 0  # bytes of payload
        self._instructions: list[Instruction] = []
        self._kept: list[object] = []  # what the instructions point into
        self.messages, self._open = 0, dict[int, None]()

    def stage(self, name: str, *shape: int) -> Bytes:
        """Returns a staging buffer, which other scripts reuse once this one has run."""
        self._kept.append(memory := self.player.stage(name, *shape))
        return memory

    def mpi(self, function: str, *args: Any, done: NDArray[np.int32] = _ALWAYS) -> None:
        """Adds a call to MPI. Its arguments may be arrays, MPI objects and integers."""
        self._add(_mpi_function(function), done, *args)

    def kernel(
        self, kernel: Kernel, args: Any, first: int = 0, done: NDArray[np.int32] = _ALWAYS
    ) -> None:
        self._add(self.player.address(kernel), done, record(args), first)

    def send(self, rank: int, data: Bytes) -> list[int]:
        self.sent += data.nbytes
        return self._post("MPI_Isend", rank, data)

    def receive(self, rank: int, data: Bytes) -> list[int]:
        """Messages between two ranks are received in the order in which they were sent."""
        self.received += data.nbytes
        return self._post("MPI_Irecv", rank, data)

    def wait(self, requests: Iterable[int]) -> None:
        player = self.player
        for request in [each for each in requests if each in self._open]:
            del self._open[request]
            arguments = player.requests[request:], player.done, player.status
            self.mpi("MPI_Test", *arguments, done=player.done)

    def convert(self, parts: Bytes, wire: Wire, out: Bytes, out_wire: Wire) -> None:
        """Converts `parts` into `out`, both [rows, bytes]. A stack of parts is summed first."""
        if not out.size:
            return
        parts = parts[None] if parts.ndim == 2 else parts
        self._kept += parts, out
        args = ConvertArgs(
            parts=pointer(parts),
            part_count=len(parts),
            part_step=parts.strides[0],
            part_row_step=parts.strides[1],
            part_block_step=wire.block_bytes,
            out=pointer(out),
            out_row_step=out.strides[0],
            out_block_step=out_wire.block_bytes,
            rows=len(out),
            blocks=out.shape[1] // out_wire.block_bytes,
        )
        self.kernel(wire.converter(out_wire), args)

    def add(self, first: Bytes, second: Bytes, out: Bytes, wire: Wire) -> None:
        """Writes the sum of two parts, which may lie anywhere. `out` may be one of them."""
        self._kept.append(second)
        strides = pointer(second) - pointer(first), *first.strides
        self.convert(as_strided(first, (2, *first.shape), strides), wire, out, wire)

    def encode(self, x: Bytes, out: Bytes, wire: Wire) -> None:
        self.convert(x, wire.plain, out, wire)

    def decode(self, data: Bytes, x: Bytes, wire: Wire) -> None:
        self.convert(data, wire, x, wire.plain)

    def wait_all(self) -> None:
        """Waits for every message that is still under way."""
        self.wait(self._open)

    @cached_property
    def start(self) -> NDArray[np.int64]:
        """The cursor at the script's beginning. Nothing can be added once this has been read."""
        self.wait_all()
        self._table = np.array(self._instructions, np.int64)
        self._instructions.clear()
        return np.array([pointer(self._table), len(self._table)], np.int64)

    def play(self, times: int = 1, starts: bool = True, waits: bool = True) -> None:
        """Runs the script from Python, outside a step."""
        cursor, start = pointer(self.player.cursor), pointer(self.start)
        args = record(PlayArgs(start, start, cursor, cursor, starts, waits))
        function, address = KernelFunction(self.player.address(PLAY)), pointer(args)
        with blocking:
            for _ in range(times):
                function(address, 0, 0, None)

    def _post(self, function: str, rank: int, data: Bytes) -> list[int]:
        if not data.size:
            return []
        assert data.flags.c_contiguous and self.messages < MAX_REQUESTS
        player, request = self.player, self.messages
        envelope = MPI.BYTE, rank, player.tag, player.comm
        self.mpi(function, data, data.nbytes, *envelope, player.requests[request:])
        self.messages, self._open[request] = request + 1, None
        return [request]

    def _add(self, function: int, done: NDArray[np.int32], *args: Any) -> None:
        self._kept.append(args)
        self._instructions.append(Instruction(function, pointer(done), *map(_word, args)))


def _word(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(pointer(value))
    # MPICH's handles may be negative ints, which mpi4py gives as huge unsigned numbers.
    return ctypes.c_int64(getattr(value, "handle", value)).value


@cache
def _mpi_function(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(MPI.__file__)[name], ctypes.c_void_p).value or 0
