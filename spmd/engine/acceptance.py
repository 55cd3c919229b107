"""What speculation learns as it runs: acceptance rates, and what a row costs."""

from collections.abc import Sequence

import numpy as np


class AcceptanceRates:
    """A moving average of the acceptance rate, for each kind of draft token."""

    def __init__(self, priors: Sequence[float], memory: int = 60) -> None:
        self.rates = list(priors)
        self._counts, self._memory = [4] * len(priors), memory

    def record(self, kind: int, was_accepted: bool) -> None:
        self._counts[kind] = min(self._counts[kind] + 1, self._memory)
        self.rates[kind] += (was_accepted - self.rates[kind]) / self._counts[kind]


class StepCost:
    """A least-squares line of a step's time against its rows, weighted towards recent steps."""

    DECAY = 0.99
    # A row is taken to cost this much of a one-row step, until steps show otherwise.
    PRIOR_SLOPE, PRIOR_WEIGHT = 0.25, 6.0

    def __init__(self) -> None:
        self._sums = np.zeros(5)  # of 1, rows, rows², seconds, rows * seconds
        self.fixed = self.per_row = 0.0

    def seconds(self, rows: int) -> float:
        return self.fixed + self.per_row * rows

    def record(self, rows: int, seconds: float) -> None:
        seconds = min(seconds, 1.5 * self.seconds(rows) or seconds)  # outliers are clipped
        self._sums = self._sums * self.DECAY + (1, rows, rows * rows, seconds, rows * seconds)
        count, x, xx, y, xy = self._sums.tolist()
        prior = self.PRIOR_SLOPE * y / (count + self.PRIOR_SLOPE * (x - count))
        covariance, variance = xy - x * y / count, xx - x * x / count
        slope = (covariance + self.PRIOR_WEIGHT * prior) / (variance + self.PRIOR_WEIGHT)
        self.per_row = min(max(slope, 0.02 * y / x), y / x)
        self.fixed = (y - self.per_row * x) / count
