"""Choosing a token by Gumbel-max, with noise keyed by seed, position and token id.

A token's noise does not depend on which other tokens are in the running, so the choice is the
same however the vocabulary is filtered or split.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spmd.kernels.formats import Floats

Ids = NDArray[np.intp]


@dataclass(frozen=True)
class Sampler:
    """Filters apply in transformers' order: temperature, top-k, top-p, min-p."""

    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def choose(self, logits: Floats, position: int) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not np.isfinite(logits[best]):
            raise FloatingPointError("the model gave logits that are not finite")
        if self.temperature < 1e-6:
            return best
        scores = (logits - logits[best]) / np.float32(self.temperature)
        ids = self.candidates(scores)
        return int(ids[np.argmax(scores[ids] + gumbel_noise(self.seed, position, ids))])

    def candidates(self, scores: Floats) -> Ids:
        """The tokens that pass the filters, given log-probabilities with a maximum of 0."""
        # Noise spans less than 20, so a token further behind can never win.
        floor = max(-20.0, np.log(self.min_p) if self.min_p else -np.inf)
        if 0 < self.top_k < len(scores):
            kth = np.partition(scores, -self.top_k)[-self.top_k]
        else:
            kth = -np.inf
        if self.top_p < 1:
            floor = max(floor, _nucleus_floor(scores[scores >= max(kth, -30.0)], self.top_p))
        return np.flatnonzero(scores >= max(floor, kth))


def _nucleus_floor(scores: Floats, mass: float) -> float:
    """The lowest score among the best ones that together reach `mass`."""
    total = float(np.exp(scores).sum(dtype=np.float64))
    # The tokens below this bound weigh less than 1 - mass together, so they need no sorting.
    bound = np.log((1 - mass) * total / len(scores))
    ranked = np.sort(scores[scores >= min(bound, 0)])[::-1]
    reached = np.searchsorted(np.cumsum(np.exp(ranked), dtype=np.float64), mass * total)
    return float(ranked[min(int(reached), len(ranked) - 1)])


def gumbel_noise(seed: int, position: int, ids: Ids) -> Floats:
    key = _mix(_mix(np.array([seed % 2**64], np.uint64)) + np.uint64(position))
    bits = _mix(ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key) >> np.uint64(41)
    uniform = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
    return -np.log(-np.log(uniform))


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
