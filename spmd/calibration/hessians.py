"""A matrix's inputs on the calibration text, as the Hessian of its rounding error."""

from itertools import pairwise

import numpy as np

from spmd.kernels.feedback import Feedback
from spmd.kernels.formats import BLOCK, Floats

MAX_SPAN = 4096  # columns. A wider input is cut into spans, which bounds time and memory.
BATCH_ROWS = 4096  # are summed at once, since each pass over the sums is slow
# A Hessian is averaged with a prior, which counts as so many rows for each of its columns.
PRIOR_ROWS = 0.25
DAMPING = 0.01  # the least share of that prior


class Hessian:
    """The mean outer product of some rows, in blocks along its diagonal."""

    def __init__(self, width: int) -> None:
        borders = np.linspace(0, width // BLOCK, -(-width // MAX_SPAN) + 1).astype(int) * BLOCK
        self._spans = [slice(*each) for each in pairwise(borders)]
        self._sums = [np.zeros((s.stop - s.start,) * 2, np.float32) for s in self._spans]
        self._waiting: list[Floats] = []
        self._total = self._squares = 0.0  # of the rows' weights

    def add(self, rows: Floats, scales: Floats | None = None) -> None:
        """`scales` multiply the results of the rows, as a router's weights do."""
        weights = np.ones(len(rows)) if scales is None else np.square(scales, dtype=np.float64)
        self._total += float(weights.sum())
        self._squares += float(np.square(weights).sum())
        self._waiting.append(rows if scales is None else rows * scales[:, None])
        if sum(map(len, self._waiting)) >= BATCH_ROWS:
            self._sum_waiting()

    def _sum_waiting(self) -> None:
        for span, sums in zip(self._spans, self._sums, strict=True):
            part = np.concatenate([each[:, span] for each in self._waiting])
            sums += part.T @ part
        self._waiting = []

    def estimate(self, prior: list[Floats] | None = None) -> list[Floats]:
        """Returns positive definite blocks. The fewer rows it has seen, the nearer the prior.

        Without one, the prior has no correlations, and a floor under each column's mean square.
        """
        if self._waiting:
            self._sum_waiting()
        rows = self._total**2 / self._squares if self._squares else 0
        blocks: list[Floats] = []
        for index, sums in enumerate(self._sums):
            share = max(PRIOR_ROWS * len(sums) / (PRIOR_ROWS * len(sums) + rows), DAMPING)
            mean = np.divide(sums, self._total or 1, dtype=np.float32)
            squares = mean.diagonal().copy()
            # The median, since a few columns are often thousands of times the others.
            typical = np.median(squares[squares > 0]) if squares.any() else 1
            mean *= 1 - share
            if prior:
                mean += np.float32(share) * prior[index]
            own = DAMPING if prior else share
            np.fill_diagonal(mean, mean.diagonal() + own * (squares + typical) / 2)
            blocks.append(mean)
        return blocks

    def feedback(self, prior: list[Floats] | None = None, ridge: float = 0.0) -> Feedback:
        """`ridge` adds a cost for the plain squared error of the weights."""
        blocks = self.estimate(prior)
        for block in blocks:
            np.fill_diagonal(block, block.diagonal() + ridge)
        return Feedback.of(blocks)
