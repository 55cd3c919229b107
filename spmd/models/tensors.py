"""How a layer declares a tensor: its shape, its padding, and where ranks may split it."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.formats import BLOCK, LANES, Floats

PANEL_WIDTHS = (256, 128, 64)
MIN_PANELS = 48


class Axis(NamedTuple):
    """One dimension of a weight: its padding, and how it is sharded.

    It has `parts` runs of `size` values, each padded with zeros to `padded`.
    """

    size: int
    padded: int
    parts: int = 1
    unit: int = 0  # how many stored values go to a rank together; 0 if every rank holds all
    group: int = 1  # for KV heads and the like: how many heads use each, and decide where it goes

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, size)

    @classmethod
    def of_strips(cls, size: int) -> "Axis":
        """Rows that ranks may split anywhere between two tiles."""
        return cls(size, round_up(size, LANES), unit=LANES)

    @classmethod
    def of_panels(cls, size: int) -> "Axis":
        """Columns that ranks split. Wide panels read faster, and many panels divide more evenly."""
        padded = round_up(size, BLOCK)
        fitting = (n for n in PANEL_WIDTHS if padded % n == 0 and padded // n >= MIN_PANELS)
        return cls(size, padded, unit=next(fitting, BLOCK))

    @property
    def is_split(self) -> bool:
        return bool(self.unit)

    @property
    def source_length(self) -> int:
        return self.parts * self.size

    @property
    def length(self) -> int:
        return self.parts * self.padded

    @property
    def units(self) -> int:
        return self.length // self.unit if self.unit else 1

    def places(self) -> NDArray[np.int64]:
        """Where each of the source's values is stored."""
        return (np.arange(self.parts)[:, None] * self.padded + np.arange(self.size)).ravel()

    def values_before(self, place: int) -> int:
        """How many of the source's values are stored before this place."""
        return place // self.padded * self.size + min(place % self.padded, self.size)

    def pad_columns(self, matrix: Floats) -> Floats:
        if self.length == self.source_length:
            return matrix
        padded = np.zeros((len(matrix), self.length), np.float32)
        padded[:, self.places()] = matrix
        return padded


class Sensitivity(IntEnum):
    """How much a matrix gains from more bits. A quant mix gives it so many more than its base."""

    LOW = 0
    MEDIUM = 1
    HIGH = 2
    HIGHEST = 4
    UNQUANTIZED = 32


class Tensor(NamedTuple):
    """A matrix [rows, columns], or a vector, which has no columns.

    A matrix whose columns are split is row-parallel. Its rows are split only under `--exact`.
    """

    role: str
    rows: Axis
    columns: Axis | None = None
    sensitivity: Sensitivity = Sensitivity.MEDIUM
    experts: int = 0  # if it is a stack of experts, each of which has `rows`
    interleave: int = 0  # if experts alternate, every so many rows; else each one's are together
    layer: int | None = None
    input_norm: str | None = None  # the role of the norm that its input has just been through
    is_lazy: bool = False  # whether its rows are read from the file only as tokens look them up

    @property
    def name(self) -> str:
        return tensor_name(self.role, self.layer)

    @property
    def stacked(self) -> int:
        """How many matrices or vectors it holds."""
        return self.experts or 1

    @property
    def is_row_parallel(self) -> bool:
        return bool(self.columns and self.columns.is_split)

    @property
    def is_column_parallel(self) -> bool:
        return bool(self.columns and self.rows.is_split and not self.columns.is_split)

    @property
    def run_rows(self) -> int:
        """How many rows of one expert are stored before the next expert's."""
        return self.interleave or self.rows.length

    @property
    def source_shape(self) -> tuple[int, ...]:
        """Of one expert, without padding."""
        return tuple(axis.source_length for axis in (self.rows, self.columns) if axis)

    def after_norm(self, role: str) -> "Tensor":
        """Notes the norm before its layer, if it is one of the matrices that read that."""
        return self._replace(input_norm=role) if self.is_column_parallel else self

    def stored_row(self, expert: int, row: int) -> int:
        run, place = divmod(row, self.run_rows)
        return (run * self.stacked + expert) * self.run_rows + place


def tensor_name(role: str, layer: int | None = None) -> str:
    return role if layer is None else f"layers.{layer}.{role}"


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
