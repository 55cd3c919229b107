"""Weights on the device. They go there a few megabytes at a time, each strip as one run."""

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from spmd.kernels.formats import BLOCK, LANES, Bytes, IntegerFormat, Matrix, WeightFormat
from spmd.kernels.opencl.device import Device

UPLOAD_BYTES = 1 << 22


class Piece(NamedTuple):
    """As `PIECE` in tiles.cl."""

    data: cl.Buffer
    supers: cl.Buffer | None
    first: int
    last: int
    tiles: int
    skew: int


class DeviceMatrix(NamedTuple):
    format: WeightFormat
    rows: int  # of one expert
    pieces: list[Piece]


class Layout(NamedTuple):
    """Of a matrix that stacks experts, `interleave` rows of each at a time."""

    experts: int = 1
    held: range = range(1)
    interleave: int = 0


DENSE = Layout()


def upload(device: Device, name: str, matrix: Matrix, layout: Layout) -> DeviceMatrix:
    """Only the held experts, one after another."""
    each, tiles = matrix.rows // layout.experts, matrix.columns // BLOCK
    stored = np.arange(matrix.rows // LANES).reshape(
        -1, layout.experts, (layout.interleave or each) // LANES
    )
    order = stored.swapaxes(0, 1)[layout.held.start : layout.held.stop].ravel()
    most = max(device.info.largest_buffer // (tiles * matrix.format.tile_bytes), 1)
    pieces = []
    for first in range(0, len(order), most):
        strips = order[first : first + most]
        data, supers = (
            None if source is None else _send(device, name, source, strips)
            for source in (matrix.data.swapaxes(0, 1), matrix.supers)
        )
        assert data
        pieces.append(Piece(data, supers, first, first + len(strips), tiles, matrix.skew))
    return DeviceMatrix(matrix.format, each, pieces)


def _send(device: Device, name: str, by_strip: Bytes, strips: np.ndarray) -> cl.Buffer:
    size = by_strip[0].nbytes
    buffer, step = device.allocate(len(strips) * size, name), max(UPLOAD_BYTES // size, 1)
    for at in range(0, len(strips), step):
        run = np.ascontiguousarray(by_strip[strips[at : at + step]])
        cl.enqueue_copy(device.queue, buffer, run, dst_offset=at * size)
    return buffer


def format_constants(format: WeightFormat) -> dict[str, object]:
    """What tiles.cl needs to know."""
    integer = format if isinstance(format, IntegerFormat) else IntegerFormat("", bits=0)
    return {
        "TILE_BYTES": format.tile_bytes,
        "IS_BF16": int(format.name == "bf16"),
        "BITS": integer.bits,
        "HAS_MINIMUM": int(integer.has_minimum),
        "HAS_SUPERS": int(integer.has_supers),
        "SCALES": integer.scales,
    }
