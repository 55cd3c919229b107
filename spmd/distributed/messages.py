"""Values passed between ranks, as MessagePack. A receiver names the type that it expects.

mpi4py's lower-case methods are not used, since unpickling a message can run any code.
"""

import os
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec
import numpy as np

from spmd.distributed.mpi import MPI, blocking, wait_for

if TYPE_CHECKING:
    from typing_extensions import TypeForm


def encode(value: object) -> bytes:
    return _ENCODER.encode(value)


def decode[T](data: bytes | bytearray | memoryview, kind: "TypeForm[T]") -> T:
    value: T = _decoder(cast(Any, kind)).decode(data)
    return value


def broadcast[T](comm: MPI.Comm, value: object, kind: "TypeForm[T]") -> T:
    """Returns the first rank's value. Ranks that have to wait for it sleep."""
    data = bytearray(encode(value) if comm.rank == 0 else b"")
    size = np.array([len(data)], np.int64)
    wait_for(comm.Ibcast(size).Test)
    data = data or bytearray(size[0])
    with blocking:
        comm.Bcast(data)
    return decode(data, kind)


def all_gather[T](comm: MPI.Comm, value: T, kind: "TypeForm[T]") -> list[T]:
    """Returns every rank's value. Ranks that have to wait for the slowest sleep."""
    own, sizes = encode(value), np.zeros(comm.size, np.int64)
    size = np.array([len(own)], np.int64)
    wait_for(comm.Iallgather(size, sizes).Test)
    data = memoryview(bytearray(sizes.sum()))
    with blocking:
        comm.Allgatherv(own, [data, sizes.tolist()])
    return [decode(data[start:stop], kind) for start, stop in pairwise([0, *sizes.cumsum()])]


def barrier(comm: MPI.Comm) -> None:
    wait_for(comm.Ibarrier().Test)


def _as_plain(value: object) -> object:
    if isinstance(value, Path):
        return os.fsencode(value)  # a file's name need not be UTF-8
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, range):
        return list(value)
    raise NotImplementedError(f"a {type(value).__name__} cannot be sent to another rank")


def _from_plain(kind: type, value: Any) -> object:
    if kind is Path:
        return Path(os.fsdecode(value))
    raise NotImplementedError(f"a {kind.__name__} cannot be received from another rank")


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_as_plain)


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_from_plain)
