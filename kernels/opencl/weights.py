"""Uploads weights to the device, a few megabytes at a time, with each strip contiguous."""

from typing import NamedTuple

import numpy as np
import pyopencl as cl

from spmd.kernels import formats
from spmd.kernels.formats import BLOCK, LANES, Bytes, Matrix, WeightFormat
from spmd.kernels.grid_formats import EVEN_SIGNS, GridFormat, grid_entries
from spmd.kernels.opencl.device import Device

UPLOAD_BYTES = 1 << 22
TYPES = "BF16", "F32", "INT8", "UINT4", "E8M0", "E4M3"
NAMED_CONSTANTS = {name: getattr(formats, name) for name in TYPES} | {"EVEN_SIGNS": EVEN_SIGNS}


class MatrixBuffer(NamedTuple):
    """The strips of a matrix that are in one device buffer. See tiles.cl."""

    data: cl.Buffer | None
    supers: cl.Buffer | None
    grid: cl.Buffer | None
    first: int
    last: int
    tiles: int
    super_offset: int


class DeviceMatrix(NamedTuple):
    format: WeightFormat
    rows: int  # of one expert
    buffers: list[MatrixBuffer]


class ExpertLayout(NamedTuple):
    """How a matrix stacks its experts: `interleave` rows of each at a time."""

    experts: int = 1
    held: range = range(1)
    interleave: int = 0


DENSE = ExpertLayout()


def upload(device: Device, name: str, matrix: Matrix, layout: ExpertLayout) -> DeviceMatrix:
    """Copies the held experts to the device one after another, in as few buffers as it allows."""
    expert_rows, tiles = matrix.rows // layout.experts, matrix.columns // BLOCK
    interleave_strips = (layout.interleave or expert_rows) // LANES
    stored = np.arange(matrix.rows // LANES).reshape(-1, layout.experts, interleave_strips)
    order = stored.swapaxes(0, 1)[layout.held.start : layout.held.stop].ravel()
    max_strips = max(device.info.largest_buffer // (tiles * matrix.format.tile_bytes), 1)
    buffers, grid = [], None
    if isinstance(matrix.format, GridFormat):
        entries = grid_entries(matrix.format.grid).view(np.uint8)
        grid = _send(device, name, entries[None], np.arange(1))
    for first in range(0, len(order), max_strips):
        strips = order[first : first + max_strips]
        data, supers = (
            None if source is None else _send(device, name, source, strips)
            for source in (matrix.data.swapaxes(0, 1), matrix.supers)
        )
        extent = first, first + len(strips), tiles, matrix.super_offset
        buffers.append(MatrixBuffer(data, supers, grid, *extent))
    return DeviceMatrix(matrix.format, expert_rows, buffers)


def _send(device: Device, name: str, by_strip: Bytes, strips: np.ndarray) -> cl.Buffer:
    size = by_strip[0].nbytes
    buffer, step = device.allocate(len(strips) * size, name), max(UPLOAD_BYTES // size, 1)
    for at in range(0, len(strips), step):
        run = np.ascontiguousarray(by_strip[strips[at : at + step]])
        cl.enqueue_copy(device.queue, buffer, run, dst_offset=at * size)
    return buffer


def format_constants(format: WeightFormat) -> dict[str, object]:
    """Returns the format's constants as macros for tiles.cl, such as BITS and PLANE0_WIDTH."""
    fields = format.constants._asdict()
    for n, plane in enumerate(fields.pop("planes")):
        fields |= {f"plane{n}_{name}": value for name, value in plane._asdict().items()}
    fields |= {f"table{n}": f"{word}u" for n, word in enumerate(fields.pop("table"))}
    if grid := fields.pop("grid"):
        fields |= {f"grid_{name}": value for name, value in grid._asdict().items()}
    return {name.upper(): value for name, value in fields.items()} | NAMED_CONSTANTS
