"""A rank's part of a tensor, and where its bytes lie."""

from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.io.header import SUPERS, Header
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import BLOCK
from spmd.models.tensors import Tensor


class MappedRegion(NamedTuple):
    """The bytes of a dataset that are mapped for a box: a strided array of [panels, bytes]."""

    start: int
    shape: tuple[int, int]
    step: int  # from one panel to the next

    @property
    def length(self) -> int:
        return (self.shape[0] - 1) * self.step + self.shape[1]


class DatasetSlice(NamedTuple):
    """A slice of a dataset, which is seen as cells in [panels, outer rows, experts, inner rows].

    Rows count in units. They are outer where experts are interleaved, and inner where each
    expert's rows lie together. The other of those two axes has the size 1.
    """

    shape: tuple[int, ...]
    held: tuple[range, ...]
    cell_bytes: int

    @property
    def size(self) -> int:
        return prod(map(len, self.held)) * self.cell_bytes

    @property
    def frame(self) -> MappedRegion:
        """Its panels and outer rows, with all of the last two axes."""
        panels, rows, *_ = self.held
        row_bytes = prod(self.shape[2:]) * self.cell_bytes
        step = self.shape[1] * row_bytes
        start = panels.start * step + rows.start * row_bytes
        return MappedRegion(start, (len(panels), len(rows) * row_bytes), step)

    @property
    def run_bytes(self) -> int:
        """The length of each unbroken run."""
        return prod(map(len, self.held[self._run_axis :])) * self.cell_bytes

    def offsets(self) -> NDArray[np.int64]:
        """Where each run starts in the dataset."""
        axis = self._run_axis
        corners = np.ix_(*self.held[:axis], *(held[:1] for held in self.held[axis:]))
        return np.ravel_multi_index(corners, self.shape).ravel() * self.cell_bytes

    @property
    def _run_axis(self) -> int:
        return max((n for n, held in enumerate(self.held) if len(held) < self.shape[n]), default=0)


class Part(NamedTuple):
    """Some units of a tensor's rows, some of its columns, or some experts. None means all."""

    tensor: Tensor
    rows: range | None = None
    columns: range | None = None
    experts: range | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """[experts, rows, columns] as stored, without the axes that the tensor lacks."""
        tensor = self.tensor
        axes = (tensor.rows, self.rows), (tensor.columns, self.columns)
        sizes = [a.length if held is None else len(held) * a.unit for a, held in axes if a]
        experts = tensor.experts if self.experts is None else len(self.experts)
        return (experts, *sizes) if tensor.experts else tuple(sizes)

    @property
    def tiles(self) -> range:
        """Which of a matrix's columns it holds, counted in tiles."""
        assert self.tensor.columns
        if self.columns is None:
            return range(self.tensor.columns.length // BLOCK)
        each = self.tensor.columns.unit // BLOCK
        return range(self.columns.start * each, self.columns.stop * each)

    def boxes(self, header: Header) -> dict[str, DatasetSlice]:
        """The part's share of each of the tensor's datasets."""
        tensor, boxes = self.tensor, {}
        for name, shape in header.datasets(tensor).items():
            panels = shape[0] if tensor.is_row_parallel else 1
            columns = self.columns
            if columns and name.endswith(SUPERS):  # neighbours share those that span their border
                each = FORMATS[header.formats[tensor.name]].super_tiles
                columns = range(self.tiles.start // each, -(-self.tiles.stop // each))
            grid = [panels, tensor.rows.units, tensor.stacked, 1]
            held = [columns, self.rows, self.experts, None]
            if tensor.experts and not tensor.interleave:
                grid[1], grid[3], held[1], held[3] = 1, grid[1], None, held[1]
            ranges = tuple(some or range(size) for some, size in zip(held, grid, strict=True))
            boxes[name] = DatasetSlice(tuple(grid), ranges, prod(shape) // prod(grid))
        return boxes

    def size(self, header: Header) -> int:
        return sum(box.size for box in self.boxes(header).values())
