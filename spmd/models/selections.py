"""Which rows of a stored tensor make up one of ours, and in what order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.models.tensors import Tensor

Indexes = NDArray[np.int64]


class Selection(NamedTuple):
    """Some of a matrix's rows. A vector's rows are its values, whatever its stored shape."""

    shape: tuple[int, ...]  # of all the stored rows
    indexes: Indexes


type Selector = Callable[[Tensor], Selection]


def all_rows(tensor: Tensor) -> Selection:
    return Selection((tensor.rows.source_length,), np.arange(tensor.rows.source_length))


def by_head(tensor: Tensor) -> Selection:
    """All the rows of a stack that has a matrix for each head."""
    return Selection((tensor.rows.parts, tensor.rows.size), all_rows(tensor).indexes)


def section(index: int, shares: Sequence[int] = (1, 1), groups: int = 1) -> Selector:
    """One of several tensors that are fused along their rows, with sizes in these proportions.

    With `groups`, they take turns that many times: for instance, once for each head.
    """

    def select(tensor: Tensor) -> Selection:
        own = tensor.rows.source_length // groups
        start, period = (own * sum(some) // shares[index] for some in (shares[:index], shares))
        rows = np.arange(groups * period).reshape(groups, period)
        return Selection((rows.size,), rows[:, start : start + own].ravel())

    return select


def of_each_expert(every: int = 1, first: int = 0) -> Selector:
    """A vector with a part for each expert. Several may alternate value by value."""

    def select(tensor: Tensor) -> Selection:
        rows = tensor.rows
        indexes = first + every * np.arange(rows.source_length)
        return Selection((rows.parts, every * rows.size), indexes)

    return select


def alternate(first: int) -> Selector:
    """One of two matrices whose rows alternate."""

    def select(tensor: Tensor) -> Selection:
        count = 2 * tensor.rows.source_length
        return Selection((count,), np.arange(first, count, 2))

    return select


def reordered(selector: Selector, order: Callable[[Tensor], Indexes]) -> Selector:
    """`order` gives, for each of our rows, its place among those that `selector` takes."""

    def select(tensor: Tensor) -> Selection:
        shape, indexes = selector(tensor)
        return Selection(shape, indexes[order(tensor)])

    return select


def conv_taps(selector: Selector, taps: int) -> Selector:
    """Turns a convolution's [head, channel, tap] into [head, tap, channel]."""

    def select(tensor: Tensor) -> Selection:
        (count,), indexes = selector(tensor)
        by_tap = indexes.reshape(-1, tensor.rows.size, taps).swapaxes(1, 2)
        return Selection((count // taps, taps), by_tap.ravel())

    return select


def rope_order(heads: int, size: int, rotary_size: int, is_adjacent: bool) -> Indexes:
    """Orders each head so that rope's pairs are half a head apart, and first in each half.

    As stored, a head starts with the rows that turn: in two halves, or as adjacent pairs.
    """
    turning, others = np.split(np.arange(size), [rotary_size])
    halves = turning.reshape(-1, 2).T if is_adjacent else turning.reshape(2, -1)
    head = np.hstack([halves, others.reshape(2, -1)]).ravel()
    return (size * np.arange(heads)[:, None] + head).ravel()
