"""Ops that move activations between ranks."""

from dataclasses import dataclass

from spmd.kernels.ops.buffers import Buffer


@dataclass(frozen=True)
class AllReduce:
    """Replaces `x` by its sum over the ranks of the stage."""

    x: Buffer
    is_precise: bool = False  # whether it must be sent as f32, whatever the wire format


@dataclass(frozen=True)
class AllGather:
    """Joins the columns of the stage's ranks, `widths[n]` from each, into every row of `out`."""

    x: Buffer
    widths: tuple[int, ...]
    out: Buffer
    is_quantized: bool = False  # it may be sent as int8, since only integer matmuls read `out`


@dataclass(frozen=True)
class AllToAll:
    """Sends `columns[n]` of `x` to the stage's rank `members[n]`, and receives `widths[n]` from it.

    `out` joins what is received. This rank is one of the members.
    """

    x: Buffer
    members: tuple[int, ...]
    columns: tuple[range, ...]
    widths: tuple[int, ...]
    out: Buffer


@dataclass(frozen=True)
class Send:
    """Hands `x` to ranks of the next stage."""

    x: Buffer
    targets: tuple[int, ...]


@dataclass(frozen=True)
class Receive:
    """Fills `x` from a rank of the stage before."""

    x: Buffer
    source: int


Collective = AllReduce | AllGather | AllToAll | Send | Receive
