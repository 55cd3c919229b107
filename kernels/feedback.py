"""Error feedback: rounding a row's weights in turn, so that later ones make up for earlier errors.

With H the mean outer product of a matrix's inputs (its Hessian), an error e in a row costs e H e.T.
Writing H = R R.T with R upper triangular makes that a sum of squares, each of which depends on one
more weight than the last. This is GPTQ, in the form that needs no inverse of H (LDLQ).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.formats import BLOCK, Floats


class Span(NamedTuple):
    """Whole tiles of columns, within which errors are fed back."""

    columns: NDArray[np.intp]  # in the order in which they are rounded
    # For each tile, BLOCK floats for each column before it: what that column's error adds to the
    # tile's weights. Then a row for each of the tile's own columns: what it gains from the errors
    # of those before it in the tile, and on the diagonal the cost of its own.
    gains: Floats


class Feedback(NamedTuple):
    spans: Sequence[Span]

    @classmethod
    def of(cls, hessians: Sequence[Floats]) -> "Feedback":
        """From the blocks on the Hessian's diagonal, which must be positive definite."""
        starts = np.cumsum([0, *map(len, hessians)])
        return cls([_span(each, start) for each, start in zip(hessians, starts, strict=False)])


def _span(hessian: Floats, start: int) -> Span:
    # The costliest columns go first, while many are left to make up for them. Tiles stay whole.
    costs = hessian.diagonal().reshape(-1, BLOCK)
    tiles = np.argsort(-costs.sum(1), kind="stable")
    order = (tiles[:, None] * BLOCK + np.argsort(-costs[tiles], kind="stable")).ravel()
    backwards = hessian.take(order[::-1], 0).take(order[::-1], 1) / costs.mean()
    upper = np.ascontiguousarray(np.linalg.cholesky(backwards)[::-1, ::-1])
    gains = []
    for first in range(0, len(order), BLOCK):
        tile = slice(first, first + BLOCK)
        own = upper[tile, tile]
        within = (own / own.diagonal()).T
        np.fill_diagonal(within, np.square(own.diagonal()))
        gains += [upper[:first, tile] @ np.linalg.inv(own), within]
    return Span(start + order, np.concatenate(gains, dtype=np.float32))
