"""Sets of a file's bytes, as arrays of sorted [start, stop) pairs that do not touch."""

import os
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ranges = NDArray[np.int64]


def union(parts: Iterable[ArrayLike]) -> Ranges:
    pairs = np.concatenate([np.empty((0, 2)), *(np.reshape(each, (-1, 2)) for each in parts)])
    starts, stops = np.sort(pairs.astype(np.int64), axis=0).T
    is_gap = starts[1:] > stops[:-1]
    firsts, lasts = np.append(True, is_gap)[: len(starts)], np.append(is_gap, True)[: len(starts)]
    return np.stack([starts[firsts], stops[lasts]], axis=1)


def without(ranges: Ranges, others: Ranges) -> Ranges:
    edges = np.union1d(ranges, others)
    is_in, is_out = (
        np.searchsorted(each.ravel(), edges[:-1], "right") % 2 for each in (ranges, others)
    )
    return union([np.stack([edges[:-1], edges[1:]], axis=1)[is_in > is_out]])


def size(ranges: Ranges) -> int:
    return int(np.diff(ranges).sum())


def batches(ranges: Ranges, most: int) -> Iterator[Ranges]:
    """Cuts the ranges into batches of `most` bytes. The last may be smaller."""
    batch, room = [], most
    for start, stop in ranges.tolist():
        while start < stop:
            batch.append((start, min(stop, start + room)))
            start, room = batch[-1][1], room - (batch[-1][1] - start)
            if not room:
                yield np.array(batch)
                batch, room = [], most
    if batch:
        yield np.array(batch)


def read(descriptor: int, ranges: Ranges) -> bytes:
    return b"".join(os.pread(descriptor, stop - start, start) for start, stop in ranges.tolist())
